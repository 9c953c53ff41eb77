"""A run's directory: where each file is, how it is locked, and which checkpoint to read."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.checkpoint.atomic import remove_obsolete, remove_unfinished, require_writable, write_atomically
from distrl.checkpoint.blocks import BlockFiles
from distrl.checkpoint.file import Checkpoint, DamagedCheckpoint
from distrl.checkpoint.layout import (
    CHECKPOINTS,
    CODE_FILE,
    LOCK_FILE,
    SUMMARY_FILE,
    URL_FILE,
    first_grid_run,
    read_summary,
    require_no_grid,
    write_summary,
)
from distrl.checkpoint.live_directory import (
    DirectoryLock,
    FileStamp,
    RunPath,
    TrackedPath,
    file_stamp,
    is_altered,
    user_path,
    writing_to,
)
from distrl.config import yaml_text
from distrl.config.schema import Config
from distrl.core.errors import InputError, suggest

log = logging.getLogger(__name__)

_KEPT_CHECKPOINTS = 2
_CONFIG = "config.yaml"
_SUFFIX = ".safetensors"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_STEP = re.compile(r"[0-9][0-9_]{0,24}(\.[0-9]{1,24})?(e\+?[0-9]{1,2})?")  # also 1e4, as a config has it
_LISTED = 12  # names or steps in a message


class RunDirectory:
    """While it is `claimed`, its paths follow the directory if it moves, even if another takes its name."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._lock: DirectoryLock | None = None
        self._texts: dict[str, str] = {}  # the small files that this learner has written, by name
        self._best_stamp: FileStamp = None
        self._given = Path(os.path.expanduser(path))
        self._lay_out(self._given)

    def _lay_out(self, root: RunPath) -> None:
        self.root = root
        self.metrics = root / "metrics.jsonl"
        self.tensorboard = root / "tensorboard"
        self.replay = BlockFiles(root / "replay")  # of a single learner
        self._replay_shares = {1: [self.replay]}
        self.ope_input = root / ".appraisal"  # has a checkpoint while its value is estimated from logs
        self._config = root / _CONFIG
        self._summary = root / SUMMARY_FILE
        self._checkpoints = root / CHECKPOINTS
        self._best = self._checkpoints / "best.safetensors"

    def replay_shares(self, ranks: int) -> list[BlockFiles]:
        """The files of each rank's share of the replay."""
        if ranks not in self._replay_shares:
            self._replay_shares[ranks] = [BlockFiles(self.root / "replay", n, ranks) for n in range(ranks)]
        return self._replay_shares[ranks]

    @property
    def path(self) -> Path:
        """Where the directory is now."""
        return user_path(self.root)

    @property
    def resuming_command(self) -> str:
        """How to resume the run, as a phrase for a message."""
        return "the same command" + ("" if self.path == self._given else f" with run_dir={self.path}")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the directory against other learners."""
        try:
            self._lock = lock = DirectoryLock(self.path)
        except BlockingIOError:
            raise InputError(
                f"Another learner is running in {self.path}. Stop it first, or choose another run_dir."
            ) from None
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"run_dir {self.path} cannot be used: {reason}. Choose another.") from None
        try:
            self._lay_out(TrackedPath(lock))
            with contextlib.suppress(OSError):  # nothing else would remove these, and the disk may be full
                for folder in (CHECKPOINTS, "replay"):
                    remove_unfinished(Path(self.root, folder), "*.safetensors")
                for name in (_CONFIG, SUMMARY_FILE, CODE_FILE, URL_FILE, "metrics.jsonl", "*.distrl"):
                    remove_unfinished(Path(self.root), name)
            yield
        finally:
            self._lock = None
            self._lay_out(self.path)
            lock.close()

    def is_lost(self) -> bool:
        """Whether the directory was deleted while it was claimed."""
        return self._lock is not None and self._lock.is_lost()

    def recover(self) -> None:
        """Continues in a new directory if this one was deleted. The next save fills it."""
        if self._lock and self._lock.is_lost():
            self._lock.recover()

    def restore_texts(self) -> None:
        """Writes the small files again that are missing. One that the user has edited stays as it is."""
        for name, text in self._texts.items():
            if not os.path.exists(self.root / name):
                self._write_text(name, text)

    @contextlib.contextmanager
    def publishing_url(self, metrics_url: str | None) -> Iterator[None]:
        """Keeps the learner's metrics address in a file, where `distrl status` finds it."""
        with contextlib.suppress(OSError):
            self._write_text(URL_FILE, metrics_url or "")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                self._remove_text(URL_FILE)

    def reserves(self, path: Path) -> bool:
        """Whether `path` is, or is inside, one of the run's own files or folders."""
        own = self.metrics, self.tensorboard, self.ope_input, self._config, self._summary, self._checkpoints
        return any(
            path.resolve().is_relative_to(user_path(one).resolve())
            for one in (*own, *(self.root / name for name in (URL_FILE, LOCK_FILE, CODE_FILE)))
        )

    def require_writable(self) -> None:
        require_writable("run_dir", self.path, user_path(self.metrics))

    def resume_point(self) -> Checkpoint | None:
        """The checkpoint to resume from. None if there is no run here, or one that failed before a batch."""
        if self._numbered():
            stored, summary = self._newest_undamaged(), self.summary()
            failed_at_once = summary.get("status") == "failed" and summary.get("env_steps") == 0
            return None if stored.progress.version == 0 and failed_at_once else stored
        if run := first_grid_run(self.path):  # a run here would hide them from the report, and block the grid
            raise InputError(
                f"{self.path} holds a grid of runs, such as {run.name}. Choose another run_dir, or add to "
                "the grid with a longer list, such as seed=0,1,2."
            )
        for path in map(user_path, (self._config, self.metrics, self._summary, self._best)):
            if os.path.exists(path):
                raise InputError(
                    f"{self.path} holds {path.name} but no checkpoint to resume from, and a new run would "
                    "overwrite it. Choose another run_dir, or move the file."
                )
        return None

    def checkpoint(self, name: str | int | os.PathLike[str] = "latest") -> Checkpoint:
        """Reads `latest`, `best`, a saved name, a kept step, or the checkpoint file at a path.

        If this directory's own path is a checkpoint's file, that file is its `latest`.
        """
        text = os.fspath(name) if isinstance(name, os.PathLike) else str(name)
        if os.path.isfile(self.path):
            if text != "latest":
                raise InputError(
                    f"{self.path} is a file, so it has no checkpoint {text!r}. Give the run's directory."
                )
            return Checkpoint.read(self.path)
        if text == "latest":
            return self.latest()
        if text == "best":
            return self._required_best()
        if _STEP.fullmatch(text):
            if found := self._at_step(float(text.replace("_", ""))):
                return found
        elif path := self._file_named(text):
            return Checkpoint.read(path)
        if not self._numbered():
            self.latest()  # raises, since this is no run
        hint = suggest(text, ["latest", "best", *self.saved_names()])
        raise InputError(f"{self.path} has no checkpoint {text!r}.{hint} {self._listing()}")

    def saved_names(self) -> list[str]:
        return list(self._labelled("saved"))

    def kept_steps(self) -> list[int]:
        return list(self._steps("kept"))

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
        self._best_stamp = file_stamp(self._best)
        return Checkpoint.read(user_path(self._best)) if self._best_stamp else None

    def is_best_altered(self) -> bool:
        return is_altered(self._best, self._best_stamp)

    def save(self, checkpoint: Checkpoint) -> None:
        with writing_to(self._checkpoints / f"step-{checkpoint.progress.env_steps:016d}.safetensors") as path:
            path.parent.mkdir(exist_ok=True)
            checkpoint.write(path)
            # Files that sort after this one were found damaged when the run resumed.
            paths = _numbered(path.parent)
            for other in set(paths).difference([one for one in paths if one <= path][-_KEPT_CHECKPOINTS:]):
                remove_obsolete(other)

    def save_best(self, checkpoint: Checkpoint) -> None:
        with writing_to(self._best) as path:
            path.parent.mkdir(exist_ok=True)
            checkpoint.write(path)
        self._best_stamp = file_stamp(path)

    def save_named(self, name: str, checkpoint: Checkpoint) -> Path:
        """Replaces an earlier checkpoint of this name. Returns the file's path."""
        return self._write_lasting(f"saved-{require_checkpoint_name(name)}", checkpoint)

    def save_kept(self, checkpoint: Checkpoint) -> Path:
        return self._write_lasting(f"kept-{checkpoint.progress.env_steps:016d}", checkpoint)

    def write_code_digest(self, digest: str | None) -> None:
        if not digest:
            self._remove_text(CODE_FILE)
        elif digest != self._texts.get(CODE_FILE) or not os.path.exists(self.root / CODE_FILE):
            self._write_text(CODE_FILE, digest)

    def begin(self, config: Config) -> None:
        self._write_text(_CONFIG, yaml_text.dump(config.plain()))
        self._remove_text(SUMMARY_FILE)

    def summary(self) -> dict[str, Any]:
        """The contents of summary.json, or an empty dict if it cannot be read."""
        return read_summary(self.path) or {}

    def end(self, summary: dict[str, Any]) -> None:
        with writing_to(self._summary) as path:
            write_summary(path.parent, summary)

    def _write_lasting(self, stem: str, checkpoint: Checkpoint) -> Path:
        with writing_to(target := self._checkpoints / f"{stem}{_SUFFIX}") as path:
            path.parent.mkdir(exist_ok=True)
            checkpoint.write(path)
        return user_path(target)

    def _required_best(self) -> Checkpoint:
        if best := self.best():
            return best
        if (latest := self.latest()).spaces.is_game or latest.config.self_play:
            raise InputError(
                f"{self.path} holds self-play, where no return marks a best checkpoint. Use latest."
            )
        raise InputError(f"{self.path} has no best checkpoint, which needs a finished episode. Use latest.")

    def _at_step(self, step: float) -> Checkpoint | None:
        """Batches seldom end on a multiple of `keep_every`, so that names the checkpoint kept for it too."""
        kept = self._steps("kept")
        if step.is_integer() and (path := (self._steps("step") | kept).get(int(step))):
            return Checkpoint.read(path)
        if following := next((one for one in kept if one > step), None):
            found = Checkpoint.read(kept[following])
            every, batch = found.config.keep_every, following / max(found.progress.version, 1)
            # A batch may pass several multiples. One from further back had a file of its own.
            if every and step % every == 0 and 0 < step > following - max(every, batch):
                return found
        return None

    def _file_named(self, text: str) -> Path | None:
        if saved := self._labelled("saved").get(text):
            return saved
        if _NAME.fullmatch(text) and not text.endswith(_SUFFIX):
            return None
        given = Path(os.path.expanduser(text))
        places = user_path(self._checkpoints) / given, self.path / given, given
        return next(filter(os.path.isfile, places), None)

    def _listing(self) -> str:
        def listed(values: list[str] | list[int]) -> str:
            shown = values if len(values) <= _LISTED else [*values[: _LISTED - 1], "...", values[-1]]
            return ", ".join(map(str, shown))

        text = "It has latest" + (", best" if os.path.isfile(self._best) else "")
        if names := self.saved_names():
            text += f"; the saved names {listed(names)}"
        if steps := self.kept_steps():
            text += f"; the kept steps {listed(steps)}"
        return f"{text}. The path of a checkpoint's file also works."

    def _labelled(self, kind: str) -> dict[str, Path]:
        """The files `checkpoints/KIND-LABEL.safetensors`, in the order of their labels."""
        paths = sorted(user_path(self._checkpoints).glob(f"{kind}-*{_SUFFIX}"))
        return {path.stem.removeprefix(f"{kind}-"): path for path in paths}

    def _steps(self, kind: str) -> dict[int, Path]:
        return {int(label): path for label, path in self._labelled(kind).items() if label.isdecimal()}

    def _write_text(self, name: str, text: str) -> None:
        self._texts[name] = text
        with writing_to(self.root / name) as path:
            write_atomically(path, text.encode())

    def _remove_text(self, name: str) -> None:
        self._texts.pop(name, None)
        with writing_to(self.root / name) as path:
            path.unlink(missing_ok=True)

    def _newest_undamaged(self) -> Checkpoint:
        """Only resuming may skip a damaged checkpoint, since it trains the lost steps again."""
        paths = self._numbered()
        for path in paths[:0:-1]:
            try:
                return Checkpoint.read(path)
            except DamagedCheckpoint as error:
                log.warning("%s Using the one before it.", error)
        return Checkpoint.read(paths[0])

    def _numbered(self) -> list[Path]:
        return _numbered(user_path(self._checkpoints))


def _numbered(checkpoints: Path) -> list[Path]:
    return sorted(checkpoints.glob("step-*.safetensors")) if os.path.isdir(checkpoints) else []


def require_checkpoint_name(name: object) -> str:
    """A name must suit any file system, and mean nothing else to `RunDirectory.checkpoint`."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(
            f"A checkpoint cannot be named {name!r}. Use up to 100 letters, digits, '-', '_' and '.', "
            "beginning with a letter or digit, such as 'level-1'."
        )
    if name in ("latest", "best") or _STEP.fullmatch(name) or name.endswith(_SUFFIX):
        raise InputError(
            f"A checkpoint cannot be named {name!r}, since latest, best, numbers and file names already "
            "choose checkpoints. Use a name such as 'level-1'."
        )
    return name


def checkpoint_at(location: str) -> Checkpoint:
    """A checkpoint's file, a run's latest, or the one that `RUN_DIR:NAME` names."""
    run_dir, _, name = (path := os.path.expanduser(location)).rpartition(":")
    if name and os.path.isdir(run_dir) and not os.path.exists(path):
        return RunDirectory(run_dir).checkpoint(name)
    return RunDirectory(path).checkpoint()
