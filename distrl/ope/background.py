"""Estimates the value of a run's checkpoints from its `ope_dataset`, in a process beside the training.

The process is `python -m distrl.ope.background POLICY RESULT CWD`. The estimators are imported on use, so
that a run without such a dataset starts sooner.
"""

import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.live_directory import DirectoryHandle, RunPath, writing_to
from distrl.core.errors import DistrlError
from distrl.core.processes import Child, exit_with_parent
from distrl.telemetry.catalog import MetricValues

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def check_ope_dataset(checkpoint: Checkpoint) -> None:
    """Checks that the run's `ope_dataset`, if it has one, can be read and fits the policy."""
    if (config := checkpoint.config).ope_dataset:
        from distrl.ope.api import OPEOptions, load_episodes
        from distrl.ope.problem import require_folds
        from distrl.ope.trained_policy import LoggedPolicyEvaluator

        episodes = load_episodes(str(config.ope_dataset), OPEOptions(columns=config.ope_columns))
        LoggedPolicyEvaluator(checkpoint, episodes, config.ope_greedy)
        require_folds(episodes, OPEOptions.folds)


class BackgroundOPE:
    """Works on one checkpoint at a time. Of those that are submitted meanwhile, only the newest is next."""

    def __init__(self, workspace: RunPath) -> None:
        self._workspace = workspace
        self._policy, self._result = workspace / "policy.safetensors", workspace / "result.json"
        self._cwd: DirectoryHandle | None = None  # for a relative dataset path, in case of a later chdir
        self._child: Child | None = None
        self._child_workspace = ""  # the workspace's path when the child was started
        self._waiting: Checkpoint | None = None
        self._started: Checkpoint | None = None  # the last that was given to a child
        self._latest: MetricValues = {}
        self._unreported: MetricValues = {}
        self._failure = ""

    def submit(self, checkpoint: Checkpoint) -> None:
        """A checkpoint that was submitted before is tried again only if it got no estimates."""
        is_due = checkpoint.progress.env_steps > self._started_steps or not (self._child or self.final)
        if checkpoint.config.ope_dataset and is_due:
            self._cwd = self._cwd or DirectoryHandle(Path())
            self._waiting = replace(checkpoint, learning={})

    def poll(self) -> MetricValues:
        """Returns the estimates that have arrived since the last call, if any."""
        self._advance()
        values, self._unreported = self._unreported, {}
        return values

    @property
    def final(self) -> MetricValues:
        """The estimates, if they are the newest checkpoint's."""
        is_newest = not self._waiting and self._latest.get("ope_env_steps") == self._started_steps
        return self._latest if is_newest else {}

    def finish(self, must_stop: Callable[[], bool]) -> None:
        """Waits for the newest checkpoint's estimates, and abandons those of an older one."""
        if self._waiting:
            self._stop()
        if self._waiting or self._child:
            log.info("Estimating the last checkpoint's value from the logs.")
        while (self._waiting or self._child) and not must_stop():
            self._advance()
            time.sleep(_POLL_SECONDS)
        if self._waiting or self._child:
            log.warning("Stopped before the last checkpoint's value was estimated. `distrl ope` can do that.")
        elif self._failure and not self.final:
            log.warning("The last checkpoint's value could not be estimated (%s).", self._failure)

    def close(self) -> None:
        self._stop()
        if self._cwd:
            self._cwd.close()
        self._cwd = None

    @property
    def _started_steps(self) -> int:
        return self._started.progress.env_steps if self._started else -1

    def _advance(self) -> None:
        if self._child and self._child_workspace != os.fspath(self._workspace):  # its files have gone
            self._waiting = self._waiting or self._started
            self._stop()
        if self._child and (status := self._child.exit_status()) is not None:
            self._collect(status)
            self._stop()
        if self._waiting and not self._child:
            self._start(self._waiting)

    def _start(self, checkpoint: Checkpoint) -> None:
        assert self._cwd
        self._started, self._waiting, self._child_workspace = checkpoint, None, os.fspath(self._workspace)
        self._stop()  # a learner that was killed may have left a result
        try:
            with writing_to(self._policy) as path:
                path.parent.mkdir()
                checkpoint.write(path)
            files = os.path.abspath(self._policy), os.path.abspath(self._result)
            self._child = Child(__name__, [*files, str(self._cwd.stable_path())])
        except OSError as error:
            self._warn(str(error))

    def _collect(self, status: int) -> None:
        try:
            values = json.loads(Path(self._result).read_text())
        except (OSError, ValueError):
            values = {"error": f"its process ended with status {status}"}
        if "error" in values:
            self._warn(values["error"])
        else:
            self._latest = self._unreported = {"ope_env_steps": self._started_steps, **values}

    def _stop(self) -> None:
        if self._child:
            self._child.stop()
        self._child = None
        shutil.rmtree(Path(self._workspace), ignore_errors=True)

    def _warn(self, cause: str) -> None:
        if not self._failure:
            log.warning("A checkpoint's value could not be estimated (%s). The run goes on.", cause)
        self._failure = cause


def _estimate_metrics(checkpoint: Checkpoint) -> MetricValues:
    from distrl.ope.api import OPEOptions, estimate_policies

    config = checkpoint.config
    options = OPEOptions(greedy=config.ope_greedy, columns=config.ope_columns)
    summary = estimate_policies(str(config.ope_dataset), {config.run_dir: checkpoint}, options)[0].summary
    values: MetricValues = {
        "ope_behavior_value": summary["dm"]["v_behavior"],
        "ope_effective_episodes": summary["diagnostics"]["effective_sample_size"],
        "ope_unsupported_share": summary["diagnostics"]["unsupported_share"],
        "ope_converged": int(summary["model"]["converged"]),
    }
    for name in options.estimators:
        # A withheld figure is None, and not absent, so that it replaces an earlier checkpoint's.
        values[f"ope_value/{name}"] = summary[name]["v_target"]
        low, high = summary[name]["interval"] or (None, None)
        values |= {f"ope_value_low/{name}": low, f"ope_value_high/{name}": high}
    return values


def _main(policy: str, result: str, cwd: str) -> None:
    exit_with_parent()
    os.chdir(cwd)
    logging.disable()  # the learner has already logged the dataset's warnings
    try:
        answer = json.dumps(_estimate_metrics(Checkpoint.read(Path(policy))))
    except DistrlError as error:
        answer = json.dumps({"error": str(error)})
    try:
        Path(result).write_text(answer)
    except OSError:  # the disk is full, or the directory is gone; the learner reports the status
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
