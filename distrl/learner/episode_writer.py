"""The learner's end of `record`: checks the episodes that actors send, and adds them to the file."""

import logging
import os
from pathlib import Path

from distrl.agent.recorder import chunk_spec
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.directory import RunDirectory
from distrl.config.schema import Config
from distrl.core.errors import InputError, ProtocolError
from distrl.core.specs import Arrays
from distrl.offline.datasets.recording import RUN_RECORDING, RecordingWriter

log = logging.getLogger(__name__)


def recording_path(config: Config) -> Path:
    run = RunDirectory(config.run_dir)
    path = run.path / RUN_RECORDING if config.record is True else Path(os.path.expanduser(str(config.record)))
    if run.reserves(path):
        raise InputError(
            f"record is {path}, which the run needs for itself. Set record=true, or another path."
        )
    return path


class EpisodeWriter:
    def __init__(self, config: Config, parts: AgentSpec) -> None:
        self._file = RecordingWriter(recording_path(config), chunk_spec(config, parts.spaces, parts))
        self._is_writing = True
        self.episodes = 0

    def add(self, chunk: Arrays) -> None:
        try:
            self._file.spec.check(chunk)
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        try:
            if self._is_writing:
                self._file.append(chunk)
                self.episodes += len(chunk["length"])
        except OSError as error:
            self._is_writing = False
            log.warning("Could not write %s (%s). The run goes on without recording.", self._file.path, error)

    def close(self) -> None:
        self._file.close()
