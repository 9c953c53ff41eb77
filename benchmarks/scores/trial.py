"""One run, and what its last policy scores."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NotRequired, TypedDict

from benchmarks.process import DISTRL, run

Judge = Callable[[Path], dict[str, float]]  # further figures of a finished run

SEEDS = 3
_CURVE_POINTS = 20


class Trial(TypedDict):
    score: float  # the noise-free policy's mean return
    success_rate: NotRequired[float]  # of the same episodes, if the environment tells
    figures: NotRequired[dict[str, float]]  # from the case's judge
    steps: int
    seconds: float
    cpu_seconds: NotRequired[float]  # of all the training's processes. A resumed run has none
    lag: float  # the mean over the run
    curve: list[tuple[int, float]]  # steps, and the mean return in training


def trial(arguments: list[str], seed: int, run_dir: Path, episodes: int, judge: Judge | None = None) -> Trial:
    """A run that `run_dir` holds already is resumed."""
    is_new, before = not (run_dir / "metrics.jsonl").exists(), _children_seconds()
    run([*DISTRL, "train", *arguments, f"seed={seed}", f"run_dir={run_dir}"])
    cpu_seconds = round(_children_seconds() - before)
    played = json.loads(run([*DISTRL, "eval", str(run_dir), "--episodes", str(episodes), "--json"]).stdout)
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    result = Trial(
        score=round(played["mean_capped_return" if played["mean_return"] is None else "mean_return"], 3),
        steps=rows[-1]["env_steps"],
        seconds=round(rows[-1]["run_seconds"]),
        lag=round(fmean([row["policy_lag"] for row in rows if "policy_lag" in row] or [0]), 2),
        curve=_curve(rows),
    )
    if played.get("success_rate") is not None:
        result["success_rate"] = round(played["success_rate"], 3)
    if judge:
        result["figures"] = {name: round(float(one), 4) for name, one in judge(run_dir).items()}
    if is_new:
        result["cpu_seconds"] = cpu_seconds
    print(f"seed {seed}: {result['score']:.5g} after {result['seconds']} s", file=sys.stderr, flush=True)
    return result


def score(arguments: list[str], seed: int, episodes: int) -> float:
    with tempfile.TemporaryDirectory() as run_dir:
        return trial(arguments, seed, Path(run_dir), episodes)["score"]


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _curve(rows: list[dict[str, Any]]) -> list[tuple[int, float]]:
    """The last row in each of some equal parts of the run."""
    last = rows[-1]["env_steps"]
    by_part = {
        (row["env_steps"] - 1) * _CURVE_POINTS // last: (row["env_steps"], round(row["mean_return"], 1))
        for row in rows
        if row.get("mean_return") is not None
    }
    return list(by_part.values())
