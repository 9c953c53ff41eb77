"""`python -m benchmarks.ope.coverage [GROUP ...]`: how often the intervals that are shown hold the truth."""

import sys
from typing import NamedTuple

import numpy as np

from benchmarks.ope.problems import Balancing, Case, Pumping, control, lake, rare_clicks
from distrl.ope.callables import callable_target
from distrl.ope.estimation import estimate
from distrl.ope.estimators import ESTIMATORS
from tests.support.logged import GAMMA


class Study(NamedTuple):
    case: Case
    datasets: int = 100
    estimators: tuple[str, ...] = ESTIMATORS
    folds: int = 5


_CHANCES = [(0.1, 0.05), (0.2, 0.1), (0.2, 0.0), (0.5, 0.1), (1.0, 0.5)]
_NO_MODEL = ("is", "wis")
GROUPS = {
    "tables": [
        *(Study(lake(*chances, 2000)) for chances in _CHANCES),
        Study(lake(0.1, 0.05, 300)),
        Study(lake(0.1, 0.05, 1000, cut=0.02)),
        Study(rare_clicks(1000)),
    ],
    # Short episodes and two folds make a hundred fits affordable.
    "networks": [
        Study(control(Balancing(1), Balancing(1.5), 300, 40), folds=2),
        Study(control(Pumping(0), Pumping(0.15), 300, 40), folds=2),
    ],
    "weights": [
        *(Study(control(Balancing(1), Balancing(gain), 300, 500), 100, _NO_MODEL) for gain in (1.2, 1.5)),
        Study(control(Pumping(0), Pumping(0.08), 200, 200), 100, _NO_MODEL),
    ],
    "defaults": [
        Study(control(Balancing(1), Balancing(1.2), 300, 500), 20),
        Study(control(Pumping(0), Pumping(0.08), 200, 200), 20),
    ],
}


def row(study: Study) -> str:
    case, summaries = study.case, []
    for seed in range(study.datasets):
        logs = case.logs(np.random.default_rng(seed))
        target = callable_target(case.policy, logs, batched=True)
        summaries.append(estimate(target, study.estimators, GAMMA, study.folds).summary)
    behavior, truth = case.values()
    cells = [case.name, f"{behavior:.3g}, {truth:.3g}", str(study.datasets)]
    for name in ESTIMATORS:
        found = [one[name] for one in summaries if name in one and "unavailable" not in one[name]]
        cells.append(_cell(found, truth, truth - behavior) if name in study.estimators else "")
    return f"| {' | '.join(cells)} |"


def _cell(found: list[dict], truth: float, delta: float) -> str:
    """The value's intervals that hold it, in brackets the difference's, those shown, and the median error."""
    if not found:
        return "withheld"
    shown = [one for one in found if one["interval"]]
    values, deltas = (
        sum(one[span][0] <= wanted <= one[span][1] for one in shown)
        for span, wanted in (("interval", truth), ("delta_interval", delta))
    )
    error = np.median([abs(one["v_target"] / truth - 1) for one in found])
    return f"{values} ({deltas}) of {len(shown)}, {error:.1%}"


if __name__ == "__main__":
    print(f"| Logs | Values | Datasets | {' | '.join(ESTIMATORS)} |\n" + "|---" * 8 + "|")
    for group in sys.argv[1:] or GROUPS:
        for study in GROUPS[group]:
            print(row(study), flush=True)
