"""Tries a config on its environment, and writes nothing."""

from contextlib import closing

from distrl.core.interfaces import Hardware
from distrl.runtime.blueprint import Blueprint
from distrl.runtime.collector import Collector
from distrl.runtime.config.resolution import Request
from distrl.runtime.config.schema import Config
from distrl.runtime.config.sources import Given
from distrl.runtime.judging.appraiser import require_judgeable
from distrl.runtime.judging.archivist import recording_path
from distrl.runtime.model import Model
from distrl.runtime.storage.directory import RunDirectory
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

_MOST_ENVS = 2


def rehearse(given: Given) -> tuple[Config, Blueprint]:
    """The config that `train` would use and its parts, once an untrained policy has made a fragment."""
    request = Request(given)
    stored = RunDirectory(request.run_dir).resume_point()
    config = request.resumed(stored.config, stored.spaces) if stored else request.new_run
    if config.record:
        recording_path(config)
    small = config.model_copy(update={"envs_per_actor": min(config.envs_per_actor, _MOST_ENVS)})
    with (
        closing(Model(config, request.spaces, Hardware("cpu", "eager"), None)) as model,
        closing(Collector(small, request.spaces, 0, Stopwatch(*ACTOR_PHASES))) as collector,
    ):
        require_judgeable(model.policy_snapshot())
        collector.load(model.parameters)
        fragment = collector.collect()
        model.warn_of_silent_signals(fragment)
        model.parts.connectors.learn(fragment)
        model.parts.connectors.rewards(fragment)
    return config, model.parts
