"""Has a run's checkpoints judged from its `ope_dataset`, in another process, so that training goes on."""

import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.handle import DirectoryHandle
from distrl.checkpoint.upkeep import Place, writing_to
from distrl.core.processes import Child
from distrl.telemetry.catalog import Figures

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


def require_judgeable(checkpoint: Checkpoint) -> None:
    """That the run's dataset can be read, and fits its policy."""
    if checkpoint.config.ope_dataset:
        from distrl.ope.process import check_dataset  # other runs start sooner without it

        check_dataset(checkpoint)


class BackgroundOPE:
    """One at a time. Of the checkpoints that are written meanwhile, the newest is next."""

    def __init__(self, workspace: Place) -> None:
        self._latest: Figures = {}
        self._is_news = False
        self._workspace = workspace
        self._policy, self._result = workspace / "policy.safetensors", workspace / "result.json"
        self._home: DirectoryHandle | None = (
            None  # where the dataset's path starts, whoever changes directory
        )
        self._judged: Checkpoint | None = None
        self._opened_at = ""
        self._child: Child | None = None
        self._waiting: Checkpoint | None = None
        self._steps = -1  # of the checkpoint that was last taken up
        self._failure = ""

    def submit(self, checkpoint: Checkpoint) -> None:
        """The same one is taken up again if there was no place for its files."""
        steps, is_unjudged = checkpoint.progress.env_steps, not (self._child or self.final)
        if checkpoint.config.ope_dataset and (steps > self._steps or is_unjudged):
            self._home = self._home or DirectoryHandle(Path())
            self._waiting = replace(checkpoint, learning={})

    def news(self) -> Figures:
        """The estimates, if they have come in since the last call."""
        self._tend()
        is_news, self._is_news = self._is_news, False
        return self._latest if is_news else {}

    @property
    def final(self) -> Figures:
        """The estimates, if they are the newest checkpoint's."""
        return self._latest if not self._waiting and self._latest.get("ope_env_steps") == self._steps else {}

    def finish(self, must_stop: Callable[[], bool]) -> None:
        """Waits for the newest checkpoint's estimates, and for no other's."""
        if self._waiting:
            self._stop()
        if self._waiting or self._child:
            log.info("Judging the last checkpoint from the logs.")
        while (self._waiting or self._child) and not must_stop():
            self._tend()
            time.sleep(_TICK_SECONDS)
        if self._waiting or self._child:
            log.warning("Stopped before the last checkpoint was judged. `distrl ope` can judge it.")
        elif self._failure and not self.final:
            log.warning("The last checkpoint could not be judged from the logs (%s).", self._failure)

    def close(self) -> None:
        self._stop()
        if self._home:
            self._home.close()
        self._home = None

    def _stop(self) -> None:
        if self._child:
            self._child.stop()
        self._child = None
        shutil.rmtree(Path(self._workspace), ignore_errors=True)

    def _tend(self) -> None:
        if self._child and self._opened_at != os.fspath(self._workspace):  # its files have gone
            self._waiting = self._waiting or self._judged
            self._stop()
        if self._child and (status := self._child.exit_status()) is not None:
            self._collect(status)
            self._stop()
        if self._waiting and not self._child:
            assert self._home
            self._judged, self._waiting = self._waiting, None
            self._steps, self._opened_at = self._judged.progress.env_steps, os.fspath(self._workspace)
            self._stop()  # a learner that was killed may have left a result
            try:
                with writing_to(self._policy) as path:
                    path.parent.mkdir()
                    self._judged.write(path)
                places = [
                    os.path.abspath(self._policy),
                    os.path.abspath(self._result),
                    str(self._home.anchor()),
                ]
                self._child = Child("distrl.ope.process", places)
            except OSError as error:
                self._warn(str(error))

    def _collect(self, status: int) -> None:
        try:
            figures = json.loads(Path(self._result).read_text())
        except (OSError, ValueError):
            figures = {"error": f"its process ended with status {status}"}
        if "error" in figures:
            self._warn(figures["error"])
        else:
            self._latest, self._is_news = {"ope_env_steps": self._steps, **figures}, True

    def _warn(self, cause: str) -> None:
        if not self._failure:
            log.warning("A checkpoint could not be judged from the logs (%s). The run goes on.", cause)
        self._failure = cause
