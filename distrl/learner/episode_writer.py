"""The learner's end of `record`: checks the episodes that actors send, and adds them to the file."""

import logging
import os
from collections import deque
from pathlib import Path

from distrl.agent.recorder import chunk_spec, origin_of
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.directory import RunDirectory
from distrl.config.schema import Config
from distrl.core.errors import InputError, ProtocolError, RunError
from distrl.core.specs import Arrays
from distrl.offline.datasets.recording import RUN_RECORDING, RecordingWriter

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 256 << 20


def recording_path(config: Config) -> Path:
    run = RunDirectory(config.run_dir)
    path = run.path / RUN_RECORDING if config.record is True else Path(os.path.expanduser(str(config.record)))
    if run.reserves(path):
        raise InputError(
            f"record is {path}, which the run needs for itself. Set record=true, or another path."
        )
    return path


class EpisodeWriter:
    """What cannot be written waits in memory, and is tried again with each later chunk."""

    def __init__(self, config: Config, parts: AgentSpec) -> None:
        spec = chunk_spec(config, parts.spaces, parts)
        self._file = RecordingWriter(recording_path(config), spec, origin_of(config))
        self._waiting: deque[Arrays] = deque()
        self._waiting_bytes = self._lost_steps = 0
        self._error: OSError | None = None
        self.episodes = 0  # whose end is in the file

    def add(self, chunk: Arrays) -> None:
        try:
            self._file.spec.check(chunk)
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        self._write_waiting()
        if not self._waiting and self._write(chunk):
            return
        if self._waiting_bytes + _size(chunk) > MAX_WAITING_BYTES:
            self._lost_steps += len(chunk["reward"])
        else:  # a copy, so that the actor's shared memory comes free
            self._waiting.append({name: array.copy() for name, array in chunk.items()})
            self._waiting_bytes += _size(chunk)

    def require_whole(self) -> None:
        """At the end of a run that is saved."""
        if loss := self._last_try():
            raise RunError(f"{loss} The run itself is saved. `distrl eval --record` can add episodes.")

    def close(self) -> None:
        if loss := self._last_try():
            log.warning("%s", loss)
        self._file.close()

    def _last_try(self) -> str:
        """Says what is lost, once."""
        self._write_waiting()
        lost = self._lost_steps + sum(len(chunk["reward"]) for chunk in self._waiting)
        self._waiting.clear()
        self._waiting_bytes = self._lost_steps = 0
        return f"{self._file.path} lacks {lost:,} steps that could not be written ({self._error})." * (
            lost > 0
        )

    def _write_waiting(self) -> None:
        while self._waiting and self._write(self._waiting[0]):
            self._waiting_bytes -= _size(self._waiting.popleft())

    def _write(self, chunk: Arrays) -> bool:
        try:
            self._file.append(chunk)
        except OSError as error:
            if not self._error:
                log.warning(
                    "Could not write %s (%s). The run goes on, and tries again.", self._file.path, error
                )
            self._error = error.with_traceback(None)
            return False
        self.episodes += int((~chunk["is_open"]).sum())
        return True


def _size(chunk: Arrays) -> int:
    return sum(array.nbytes for array in chunk.values())
