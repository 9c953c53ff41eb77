"""Loads a checkpoint's policy, together with the connectors that a user has edited."""

from dataclasses import dataclass

import numpy as np

from distrl.agent.spec import AgentSpec, load_acting
from distrl.checkpoint.file import Checkpoint
from distrl.connectors.pipeline import Pipeline
from distrl.core.interfaces import ActingProtocol


@dataclass(frozen=True, kw_only=True)
class EditedCheckpoint(Checkpoint):
    """Its pipelines are a loaded policy's own, which may hold objects that no config can name."""

    connectors: Pipeline
    action_connectors: Pipeline


def load_parts(
    checkpoint: Checkpoint, slots: int, rng: np.random.Generator, with_critic: bool = False
) -> tuple[AgentSpec, ActingProtocol]:
    parts, acting = load_acting(checkpoint, slots, rng, with_critic)
    if isinstance(checkpoint, EditedCheckpoint):
        first = np.zeros(slots, int)
        parts.connectors = checkpoint.connectors.select(first)
        parts.action_connectors = checkpoint.action_connectors.select(first)
    return parts, acting
