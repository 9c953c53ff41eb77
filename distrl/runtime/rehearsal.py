"""Tries a config on its environment, and writes nothing."""

import os
from contextlib import closing
from pathlib import Path

from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.offline.datasets.recording import is_recording
from distrl.runtime.blueprint import Blueprint
from distrl.runtime.collector import Collector
from distrl.runtime.config.resolution import Request
from distrl.runtime.config.schema import Config
from distrl.runtime.config.sources import Given
from distrl.runtime.judging.appraiser import require_judgeable
from distrl.runtime.judging.archivist import recording_path
from distrl.runtime.model import Model
from distrl.runtime.origin import fresh, resumed
from distrl.runtime.storage.atomic import try_writing
from distrl.runtime.storage.directory import RunDirectory
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

_MOST_ENVS = 2


def rehearse(given: Given) -> tuple[Config, Blueprint]:
    """The config that `train` would use and its parts, once an untrained policy has made a fragment."""
    request = Request(given)
    directory = RunDirectory(request.run_dir)
    stored = directory.resume_point()
    config = (resumed(request, stored) if stored else fresh(request)).config
    _require_writable("run_dir", directory.path, directory.metrics)
    if config.record:
        path = recording_path(config)
        _require_writable("record", path, path)
        if os.path.isfile(path) and path.stat().st_size and not is_recording(path):
            raise InputError(f"record is {path}, which is not a recording. Choose another path.")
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


def _require_writable(key: str, value: Path, file: Path) -> None:
    try:
        try_writing(file)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{key} is {value}, which cannot be written: {reason}. Choose another path."
        ) from None
