"""With `record`, checks the episodes that actors send and adds them to the recording."""

import contextlib
import errno
import itertools
import logging
import os
import threading
from collections import deque
from pathlib import Path

from distrl.agent.recorder import chunk_spec, origin_of
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.live_directory import RunPath, restore_deleted, user_path, writing_to
from distrl.config.schema import Config
from distrl.core.errors import InputError, ProtocolError, RunError
from distrl.core.specs import Arrays
from distrl.datasets.recording import RUN_RECORDING, RecordingWriter

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 256 << 20


def recording_path(config: Config) -> Path:
    return user_path(_locate(config, RunDirectory(config.run_dir)))


def _locate(config: Config, run: RunDirectory) -> RunPath:
    """A recording inside the run's directory follows the directory when that moves."""
    if config.record is True:
        return run.root / RUN_RECORDING
    path = Path(os.path.expanduser(str(config.record)))
    if run.reserves(path):
        raise InputError(
            f"record is {path}, which the run needs for itself. Set record=true, or another path."
        )
    real, home = Path(os.path.realpath(path)), os.path.realpath(config.run_dir)
    return run.root / real.relative_to(home) if real.is_relative_to(home) else path


class EpisodeWriter:
    """What cannot be written waits in memory, and is tried again with each later chunk and checkpoint."""

    def __init__(self, config: Config, parts: AgentSpec, run: RunDirectory | None = None) -> None:
        self._path = _locate(config, run or RunDirectory(config.run_dir))
        self._spec, self._origin = chunk_spec(config, parts.spaces, parts), origin_of(config)
        self._file = RecordingWriter(user_path(self._path), self._spec, self._origin)
        self._written = self._file.path.open("rb")  # still readable if the file is deleted
        self._first_path = self._file.path.resolve()
        self._lock = threading.Lock()  # the receiver's thread adds, and the training thread restores
        self._waiting: deque[Arrays] = deque()
        self._waiting_bytes = self._lost_steps = 0
        self._error: OSError | None = None
        self._reported_loss = ""
        self.episodes = 0  # whose end is in the file

    def add(self, chunk: Arrays) -> None:
        try:
            self._spec.check(chunk)
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        with self._lock:
            self._write_waiting()
            if not self._waiting and self._write(chunk):
                return
            if self._waiting_bytes + _size(chunk) > MAX_WAITING_BYTES:
                self._lost_steps += len(chunk["reward"])
            else:  # a copy, so that the actor's shared memory comes free
                self._waiting.append({name: array.copy() for name, array in chunk.items()})
                self._waiting_bytes += _size(chunk)

    def restore(self) -> None:
        """Writes the chunks that wait for disk space, and all of them if the file has been deleted."""
        with self._lock, writing_to(self._path):
            self._repair()
            self._write_waiting()
            if self._waiting and self._error:
                raise self._error

    def require_complete(self) -> None:
        """Raises if the recording lacks steps. Call it once the run is saved."""
        if loss := self._new_loss():
            raise RunError(f"{loss} The run itself is saved. `distrl eval --record` can add episodes.")

    def close(self) -> None:
        if loss := self._new_loss():
            log.warning("%s", loss)
        self._file.close()
        self._written.close()

    def _repair(self) -> None:
        if isinstance(self._path, Path) and self._file.is_deleted():
            self._copy_to_a_free_path()
        self._file.resume_if_cut()
        if not isinstance(self._path, Path) and restore_deleted(self._written, self._path):
            self._reopen(Path(self._path))

    def _copy_to_a_free_path(self) -> None:
        """Outside the run's directory, another run may have taken the path."""
        first = self._first_path
        first.parent.mkdir(parents=True, exist_ok=True)
        endings = itertools.chain(["", "-recovered"], (f"-recovered-{n}" for n in itertools.count(2)))
        for ending in endings:
            with contextlib.suppress(FileExistsError, BlockingIOError):
                self._file.continue_in(path := first.with_stem(first.stem + ending))
                break
        self._path = path
        self._written.close()
        log.warning("The run's recording was deleted. It is written again, to %s.", path)

    def _reopen(self, path: Path) -> None:
        try:
            file = RecordingWriter(path, self._spec, self._origin)
        except InputError:  # the copy has the damage that the file had, and is of no use to add to
            raise OSError(errno.EIO, "It is damaged, or in use") from None
        file.path, file.lost_bytes = user_path(self._path), self._file.lost_bytes
        self._file.close()
        self._written.close()
        self._file, self._written = file, path.open("rb")

    def _new_loss(self) -> str:
        """Writes what it still can, and describes what is lost, unless it has already done so."""
        reported, self._reported_loss = self._reported_loss, self._loss()
        return "" if self._reported_loss == reported else self._reported_loss

    def _loss(self) -> str:
        losses = []
        try:
            self._repair()
        except OSError as error:
            if self._file.is_deleted():
                return f"{self._path} was deleted, and could not be written again ({error.strerror})."
        self._write_waiting()
        if cut := self._file.lost_bytes:
            losses.append(f"{self._path} lacks {cut:,} bytes of steps that something else cut off.")
        if lost := self._lost_steps + sum(len(chunk["reward"]) for chunk in self._waiting):
            losses.append(f"{self._path} lacks {lost:,} steps that could not be written ({self._error}).")
        return " ".join(losses)

    def _write_waiting(self) -> None:
        while self._waiting and self._write(self._waiting[0]):
            self._waiting_bytes -= _size(self._waiting.popleft())

    def _write(self, chunk: Arrays) -> bool:
        try:
            self._file.append(chunk)
        except OSError as error:
            if not self._error:
                log.warning("Could not write %s (%s). The run goes on, and tries again.", self._path, error)
            self._error = error.with_traceback(None)
            return False
        self.episodes += int((~chunk["is_open"]).sum())
        return True


def _size(chunk: Arrays) -> int:
    return sum(array.nbytes for array in chunk.values())
