"""Loads a checkpoint's policy into the parts that its config describes."""

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.checkpoint.file import Checkpoint
from distrl.core.interfaces import ActingProtocol


def load_acting(
    checkpoint: Checkpoint, slots: int, rng: np.random.Generator
) -> tuple[AgentSpec, ActingProtocol]:
    """Load a policy for `slots` environments or agents. If an array does not fit, name the file."""
    with checkpoint.blamed():
        parts = AgentSpec(checkpoint.config, checkpoint.spaces, slots)
        checkpoint.require_weights(parts.views.inputs.acting)
        parts.load_statistics(checkpoint.statistics)
        acting = parts.algorithm.acting(rng)
        acting.load(checkpoint.policy)
    return parts, acting
