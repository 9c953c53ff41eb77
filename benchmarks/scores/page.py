"""Writes the results into the docs: each study's table, and the plots."""

import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from benchmarks.scores import plots
from benchmarks.scores.catalog import STUDIES
from benchmarks.scores.results import Results
from benchmarks.scores.studies import Case
from benchmarks.scores.trial import Trial

_DOCS = Path(__file__).parents[2] / "docs"
PAGE = _DOCS / "reference/benchmarks.md"


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _thousands(steps: int) -> str:
    return f"{steps / 1000:,.{int(steps < 1000)}f}"


def _mean(trials: list[Trial]) -> float:
    return fmean(one["score"] for one in trials)


def _figure(name: str, trials: list[Trial]) -> str:
    return f"{name} {', '.join(_number(one['figures'][name]) for one in trials)}"


_COLUMNS: dict[str, Callable[[Case, list[Trial]], str]] = {
    "By seed": lambda _, trials: ", ".join(_number(one["score"]) for one in trials),
    "Mean": lambda _, trials: _number(_mean(trials)),
    "Success by seed": lambda _, trials: ", ".join(f"{one['success_rate']:.1%}" for one in trials),
    "Measured": lambda _, trials: "; ".join(_figure(name, trials) for name in trials[0]["figures"]),
    "Solved at": lambda case, _: f"{case.solved:g}",
    "Published": lambda case, _: case.published,
    "Processor seconds": lambda _, trials: ", ".join(f"{one['cpu_seconds']:,}" for one in trials),
    "True lag": lambda _, trials: f"{fmean(one['lag'] for one in trials):.1f}",
    "Thousands of steps": lambda _, trials: ", ".join(_thousands(one["steps"]) for one in trials),
}
_SHOWN = {
    "ppo": ("By seed", "Mean", "Published"),
    "off-policy-short": ("By seed", "Mean"),
    "off-policy": ("Mean", "Published"),
    "lag": ("By seed", "Mean", "True lag"),
    "actors": ("By seed", "Mean", "True lag"),
    "hindsight": ("Success by seed", "Mean", "Thousands of steps", "Published"),
    "sac": ("By seed", "Mean", "Published", "Processor seconds"),
    "choosing": ("By seed", "Thousands of steps", "Processor seconds"),
    "dqn": ("By seed", "Mean", "Solved at", "Published"),
    "memory": ("By seed", "Mean", "Solved at"),
    "demonstrations": ("By seed", "Solved at", "Thousands of steps"),
    "teams": ("Measured", "Thousands of steps"),
    "central-critic": ("By seed", "Mean", "Thousands of steps"),
    "self-play": ("Measured", "Published", "Thousands of steps", "Processor seconds"),
    "grids": ("By seed", "Mean", "Solved at"),
    "defaults-unseen": ("By seed", "Mean"),
    "defaults": ("By seed", "Mean", "Solved at", "Thousands of steps"),
}


def _trials(case: Case, results: Results) -> list[Trial]:
    return [results[key] for seed in case.seed_range if (key := (case.arguments, seed)) in results]


def _table(study: str, results: Results) -> str:
    names = _SHOWN[study]
    rows = [["", *names], ["---"] * (1 + len(names))]
    for case in STUDIES[study]:
        if trials := _trials(case, results):
            rows.append([case.label, *(_COLUMNS[name](case, trials) for name in names)])
        else:
            rows.append([case.label, "not run", *[""] * (len(names) - 1)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_tables(page: str, results: Results) -> str:
    """A study's table stands between `<!-- scores: STUDY -->` and `<!-- end -->`."""
    return re.sub(
        r"(?s)(<!-- scores: (\S+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n{_table(found[2], results)}\n{found[3]}",
        page,
    )


def write(results: Results) -> None:
    PAGE.write_text(with_tables(PAGE.read_text("utf-8"), results), "utf-8")
    plots.ppo([(case, _trials(case, results)) for case in STUDIES["ppo"]], _DOCS / "images/scores.svg")
    plots.choosing(
        [(case, _trials(case, results)) for case in STUDIES["choosing"]], _DOCS / "images/choosing.svg"
    )
