"""Has a run's checkpoints judged from its `ope_dataset`, in another process, so that training goes on."""

import json
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from distrl.checkpoint.file import Checkpoint
from distrl.core.processes import Child
from distrl.telemetry.catalog import Figures

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


def require_judgeable(checkpoint: Checkpoint) -> None:
    """That the run's dataset can be read, and fits its policy."""
    if checkpoint.config.ope_dataset:
        from distrl.evaluation.ope.process import check_dataset  # other runs start sooner without it

        check_dataset(checkpoint)


class BackgroundOPE:
    """One at a time. Of the checkpoints that are written meanwhile, the newest is next."""

    def __init__(self, workspace: Path) -> None:
        self._latest: Figures = {}
        self._is_news = False
        self._workspace = workspace
        self._policy, self._result = workspace / "policy.safetensors", workspace / "result.json"
        self._child: Child | None = None
        self._waiting: Checkpoint | None = None
        self._steps = -1  # of the checkpoint that was last taken up
        self._failure = ""

    def submit(self, checkpoint: Checkpoint) -> None:
        if checkpoint.config.ope_dataset and checkpoint.progress.env_steps > self._steps:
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
            self.close()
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
        if self._child:
            self._child.stop()
        self._child = None
        shutil.rmtree(self._workspace, ignore_errors=True)

    def _tend(self) -> None:
        if self._child and (status := self._child.exit_status()) is not None:
            self._collect(status)
            self.close()
        if self._waiting and not self._child:
            checkpoint, self._waiting = self._waiting, None
            self._steps = checkpoint.progress.env_steps
            self.close()  # a learner that was killed may have left a result
            try:
                self._workspace.mkdir()
                checkpoint.write(self._policy)
                self._child = Child("distrl.evaluation.ope.process", [str(self._policy), str(self._result)])
            except OSError as error:
                self._warn(str(error))

    def _collect(self, status: int) -> None:
        try:
            figures = json.loads(self._result.read_text())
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
