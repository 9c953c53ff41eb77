"""Has a run's checkpoints judged from its `ope_dataset`, in another process, so that training goes on."""

import json
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrl.core.errors import DistrlError
from distrl.core.processes import Child, exit_with_parent
from distrl.offline.estimators import ESTIMATORS
from distrl.offline.models.problem import require_folds
from distrl.runtime.config.schema import Config
from distrl.runtime.judging.hearing import Options, hear, load_episodes
from distrl.runtime.judging.replay import Replay
from distrl.runtime.storage.checkpoint import Checkpoint
from distrl.telemetry.catalog import Figures

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_POLICY, _RESULT = "policy.safetensors", "result.json"


def require_judgeable(checkpoint: Checkpoint) -> None:
    """That the run's dataset can be read, and fits its policy."""
    config = checkpoint.config
    if config.ope_dataset:
        episodes = load_episodes(config.ope_dataset, _options(config))
        Replay(checkpoint, episodes, config.ope_greedy)
        require_folds(episodes, Options.folds)


class Appraiser:
    """One at a time. Of the checkpoints that are written meanwhile, the newest is next."""

    def __init__(self) -> None:
        self.latest: Figures = {}
        self._is_news = False
        self._workspace: tempfile.TemporaryDirectory[str] | None = None
        self._child: Child | None = None
        self._waiting: Checkpoint | None = None
        self._steps = -1  # of the checkpoint that was last taken up
        self._has_failed = False

    def submit(self, checkpoint: Checkpoint) -> None:
        if checkpoint.config.ope_dataset and checkpoint.progress.env_steps > self._steps:
            self._waiting = replace(checkpoint, learning={})

    def news(self) -> Figures:
        """The estimates, if they have come in since the last call."""
        self._tend()
        is_news, self._is_news = self._is_news, False
        return self.latest if is_news else {}

    def finish(self, must_stop: Callable[[], bool]) -> None:
        """Waits for the newest checkpoint's estimates, and for no other's."""
        if self._waiting:
            self.close()
        if self._waiting or self._child:
            log.info("Judging the last checkpoint from the logs.")
        while (self._waiting or self._child) and not must_stop():
            self._tend()
            time.sleep(_TICK_SECONDS)

    def close(self) -> None:
        if self._child:
            self._child.stop()
        if self._workspace:
            self._workspace.cleanup()
        self._child = self._workspace = None

    def _tend(self) -> None:
        if self._child and self._workspace and (status := self._child.exit_status()) is not None:
            self._collect(Path(self._workspace.name, _RESULT), status)
            self.close()
        if self._waiting and not self._child:
            checkpoint, self._waiting = self._waiting, None
            self._steps = checkpoint.progress.env_steps
            try:
                self._workspace = tempfile.TemporaryDirectory(prefix="distrl-")
                checkpoint.write(Path(self._workspace.name, _POLICY))
                self._child = Child(__name__, [self._workspace.name])
            except OSError as error:
                self._warn(str(error))
                self.close()

    def _collect(self, result: Path, status: int) -> None:
        try:
            summary = json.loads(result.read_text())
        except (OSError, ValueError):
            summary = {"error": f"its process ended with status {status}"}
        if "error" in summary:
            self._warn(summary["error"])
        else:
            self.latest, self._is_news = {"ope_env_steps": self._steps, **_figures(summary)}, True

    def _warn(self, cause: str) -> None:
        if not self._has_failed:
            log.warning("A checkpoint could not be judged from the logs (%s). The run goes on.", cause)
        self._has_failed = True


def _figures(summary: dict[str, Any]) -> Figures:
    figures: Figures = {
        "ope_behavior_value": summary["dm"]["v_behavior"],
        "ope_effective_episodes": summary["diagnostics"]["effective_sample_size"],
        "ope_unsupported_share": summary["diagnostics"]["unsupported_share"],
        "ope_converged": int(summary["model"]["converged"]),
    }
    for name in ESTIMATORS:
        if (estimate := summary[name])["interval"]:
            values = estimate["v_target"], *estimate["interval"]
            figures |= {
                f"ope_value{end}/{name}": x for end, x in zip(("", "_low", "_high"), values, strict=True)
            }
    return figures


def _options(config: Config) -> Options:
    return Options(greedy=config.ope_greedy, columns=config.ope_columns)


def _appraise(workspace: Path) -> None:
    logging.disable()  # the learner has said at its start what there is to say of the dataset
    checkpoint = Checkpoint.read(workspace / _POLICY)
    config = checkpoint.config
    try:
        summary = hear(str(config.ope_dataset), {config.run_dir: checkpoint}, _options(config))[0].summary
    except DistrlError as error:
        summary = {"error": str(error)}
    (workspace / _RESULT).write_text(json.dumps(summary))


if __name__ == "__main__":
    exit_with_parent()
    _appraise(Path(sys.argv[1]))
