"""A run's directory: which file is where, and who may write."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.checkpoint.atomic import (
    remove_obsolete,
    remove_unfinished,
    require_writable,
    write_atomically,
)
from distrl.checkpoint.blocks import BlockFiles
from distrl.checkpoint.cells import CHECKPOINTS, a_cell, require_no_grid
from distrl.checkpoint.claim import LOCK_FILE, URL_FILE
from distrl.checkpoint.file import Checkpoint, DamagedCheckpoint
from distrl.checkpoint.summary import CODE_FILE, SUMMARY_FILE, read_summary, write_summary
from distrl.config import yaml_text
from distrl.config.schema import Config
from distrl.core.errors import InputError

log = logging.getLogger(__name__)

_KEPT_CHECKPOINTS = 2


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.replay = BlockFiles(self.path / "replay")
        self.appraisal = self.path / ".appraisal"  # holds a checkpoint while it is judged
        self._metrics_url = self.path / URL_FILE
        self._config = self.path / "config.yaml"
        self._summary = self.path / SUMMARY_FILE
        self._checkpoints = self.path / CHECKPOINTS
        self._best = self._checkpoints / "best.safetensors"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the directory against other learners. The system drops the lock however we end."""
        import filelock  # slow to import, and only a learner needs it

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / LOCK_FILE)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another learner is running in {self.path}. Stop it first, or choose another run_dir."
            ) from None
        except (OSError, ValueError) as error:
            raise InputError(f"run_dir {self.path} cannot be used: {error}. Choose another.") from None
        try:
            with contextlib.suppress(OSError):  # their names may never come again, and the disk may be full
                remove_unfinished(self._checkpoints, "*.safetensors")
                remove_unfinished(self.replay.path, "*.safetensors")
                for path in (self._config, self._summary):
                    remove_unfinished(self.path, path.name)
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def advertising(self, metrics_url: str | None) -> Iterator[None]:
        """Where `distrl status` finds the live run."""
        with contextlib.suppress(OSError):
            self._metrics_url.write_text(metrics_url or "")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                self._metrics_url.unlink()

    def reserves(self, path: Path) -> bool:
        own = self.metrics, self.tensorboard, self.appraisal, self._config, self._summary, self._checkpoints
        return any(
            path.resolve().is_relative_to(one.resolve())
            for one in (*own, self._metrics_url, self.path / LOCK_FILE, self.path / CODE_FILE)
        )

    def require_writable(self) -> None:
        require_writable("run_dir", self.path, self.metrics)

    def resume_point(self) -> Checkpoint | None:
        """None if a new run would lose nothing: there is none here, or one that failed before any batch."""
        if self._numbered():
            stored = self._newest_whole()
            return None if stored.progress.version == 0 and self._failed_at_once() else stored
        if cell := a_cell(self.path):  # a run here would hide them from the report, and block the grid
            raise InputError(
                f"{self.path} holds a grid of runs, such as {cell.name}. Choose another run_dir, or add to "
                "the grid with a longer list, such as seed=0,1,2."
            )
        for path in (self._config, self.metrics, self._summary, self._best):
            if os.path.exists(path):
                raise InputError(
                    f"{self.path} holds {path.name} but no checkpoint to resume from, and a new run would "
                    "overwrite it. Choose another run_dir, or move the file."
                )
        return None

    def latest(self) -> Checkpoint:
        paths = self._numbered()
        if not paths:
            require_no_grid(self.path)
            raise InputError(
                f"{self.path} holds no checkpoint. Give the run_dir that `distrl train` printed."
            )
        try:
            return Checkpoint.read(paths[-1])
        except DamagedCheckpoint as error:
            if len(paths) == 1:
                raise
            raise DamagedCheckpoint(
                f"{error} Restore it from a copy, or repeat the command that trained the run, which goes on "
                f"from {paths[-2].name}. To use that earlier policy as it is, delete the damaged file."
            ) from None

    def best(self) -> Checkpoint | None:
        return Checkpoint.read(self._best) if os.path.exists(self._best) else None

    def save(self, checkpoint: Checkpoint) -> None:
        self._checkpoints.mkdir(exist_ok=True)
        path = self._checkpoints / f"step-{checkpoint.progress.env_steps:016d}.safetensors"
        checkpoint.write(path)
        # Files that sort after this one were found damaged when the run resumed.
        kept = [other for other in self._numbered() if other <= path][-_KEPT_CHECKPOINTS:]
        for other in set(self._numbered()).difference(kept):
            remove_obsolete(other)

    def save_best(self, checkpoint: Checkpoint) -> None:
        checkpoint.write(self._best)

    def note_sources(self, digest: str | None) -> None:
        if digest:
            write_atomically(self.path / CODE_FILE, digest.encode())
        else:
            (self.path / CODE_FILE).unlink(missing_ok=True)

    def begin(self, config: Config) -> None:
        write_atomically(self._config, yaml_text.dump(config.plain()).encode())
        self._summary.unlink(missing_ok=True)

    def summary(self) -> dict[str, Any]:
        """Empty if there is none to read."""
        return read_summary(self.path) or {}

    def end(self, summary: dict[str, Any]) -> None:
        write_summary(self.path, summary)

    def _newest_whole(self) -> Checkpoint:
        """Only for resuming, which trains the lost steps again."""
        paths = self._numbered()
        for path in paths[:0:-1]:
            try:
                return Checkpoint.read(path)
            except DamagedCheckpoint as error:
                log.warning("%s Using the one before it.", error)
        return Checkpoint.read(paths[0])

    def _failed_at_once(self) -> bool:
        summary = self.summary()
        return (summary.get("status"), summary.get("env_steps")) == ("failed", 0)

    def _numbered(self) -> list[Path]:
        return (
            sorted(self._checkpoints.glob("step-*.safetensors")) if os.path.isdir(self._checkpoints) else []
        )


def checkpoint_at(place: str) -> Checkpoint:
    """A checkpoint's file, or the latest in a run's directory."""
    path = Path(os.path.expanduser(place))
    return Checkpoint.read(path) if os.path.isfile(path) else RunDirectory(path).latest()
