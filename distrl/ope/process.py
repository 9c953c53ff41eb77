"""`python -m distrl.ope.process POLICY RESULT CWD`: judges a checkpoint by its `ope_dataset`."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.core.errors import DistrlError
from distrl.core.processes import exit_with_parent
from distrl.ope.api import Options, hear, load_episodes
from distrl.ope.estimators import ESTIMATORS
from distrl.ope.logged_policy import LoggedPolicyEvaluator
from distrl.ope.models.problem import require_folds
from distrl.telemetry.catalog import Figures


def check_dataset(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    episodes = load_episodes(str(config.ope_dataset), _options(config))
    LoggedPolicyEvaluator(checkpoint, episodes, config.ope_greedy)
    require_folds(episodes, Options.folds)


def _figures(summary: dict[str, Any]) -> Figures:
    figures: Figures = {
        "ope_behavior_value": summary["dm"]["v_behavior"],
        "ope_effective_episodes": summary["diagnostics"]["effective_sample_size"],
        "ope_unsupported_share": summary["diagnostics"]["unsupported_share"],
        "ope_converged": int(summary["model"]["converged"]),
    }
    for name in ESTIMATORS:
        # None, and not absent, so that it replaces an earlier checkpoint's figure.
        values = summary[name]["v_target"], *(summary[name]["interval"] or (None, None))
        figures |= {f"ope_value{end}/{name}": x for end, x in zip(("", "_low", "_high"), values, strict=True)}
    return figures


def _options(config: Config) -> Options:
    return Options(greedy=config.ope_greedy, columns=config.ope_columns)


def _appraise(policy: Path, result: Path) -> None:
    logging.disable()  # the learner has said at its start what there is to say of the dataset
    try:
        checkpoint = Checkpoint.read(policy)
        config = checkpoint.config
        (judgement,) = hear(str(config.ope_dataset), {config.run_dir: checkpoint}, _options(config))
        answer = json.dumps(_figures(judgement.summary))
    except DistrlError as error:
        answer = json.dumps({"error": str(error)})
    try:
        result.write_text(answer)
    except OSError:  # the disk is full, or the directory is gone; the learner reports the status
        sys.exit(1)


if __name__ == "__main__":
    exit_with_parent()
    os.chdir(sys.argv[3])
    _appraise(*map(Path, sys.argv[1:3]))
