"""Tries a config on its environment, and writes nothing."""

import logging
import os
from contextlib import closing

from distrl.actor.rollout import Rollout
from distrl.agent.resolution import Request
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.atomic import require_writable
from distrl.checkpoint.directory import RunDirectory
from distrl.config.schema import Config
from distrl.config.sources import UserConfig
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.datasets.recording import is_recording
from distrl.learner.episode_writer import recording_path
from distrl.learner.resuming import foreseen
from distrl.learner.state import TrainState
from distrl.ope.background import require_judgeable
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

log = logging.getLogger(__name__)

_DRY_RUN_ENVS = 2


def dry_run(given: UserConfig) -> tuple[Config, AgentSpec]:
    """Collects one fragment with an untrained policy, writes nothing, and returns what `train` would use."""
    request = Request(given)
    config = foreseen(request).config
    recording = recording_path(config) if config.record else None
    if recording and os.path.isfile(recording) and recording.stat().st_size and not is_recording(recording):
        raise InputError(f"record is {recording}, which is not a recording. Choose another path.")
    try:
        RunDirectory(config.run_dir).require_writable()
        if recording:
            require_writable("record", recording)
    except InputError as error:  # the config may be meant for another machine
        log.warning("On this machine, %s", error)
    small = config.model_copy(update={"envs_per_actor": min(config.envs_per_actor, _DRY_RUN_ENVS)})
    with (
        closing(TrainState(config, request.spaces, Hardware("cpu", "eager"), None)) as state,
        closing(Rollout(small, request.spaces, 0, Stopwatch(*ACTOR_PHASES))) as rollout,
    ):
        require_judgeable(state.policy_snapshot())
        rollout.load(state.parameters)
        fragment = rollout.collect()
        state.parts.connectors.learn(fragment)
        state.parts.connectors.rewards(fragment)
    return config, state.parts
