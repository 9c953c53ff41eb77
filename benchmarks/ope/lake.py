"""`python -m benchmarks.ope.lake`: errors and coverage on FrozenLake, against dynamic programming."""

import numpy as np

from distrl.offline.callables import callable_target
from distrl.offline.judgement import Method, judge
from tests.support.logged import GAMMA, Lake

_DATASETS, _EPISODES = 100, 2000
_CHANCES = [(0.1, 0.05), (0.2, 0.1), (0.2, 0.0), (0.5, 0.1), (1.0, 0.5)]  # of a random action
_METHOD = Method(("dm", "dr"), GAMMA, 5, "fqe", 0)


def row(lake: Lake, behavior: float, target: float) -> str:
    logger, policy, summaries = lake.soft_best(behavior), lake.soft_best(target), []
    for seed in range(_DATASETS):
        logs = lake.log(logger, _EPISODES, np.random.default_rng(seed))
        replayed = callable_target(policy.__getitem__, logs, False, True, lambda share: None)
        summaries.append(judge(replayed, _METHOD, lambda share: None).summary)
    truth = lake.value(policy)
    cells = [f"{behavior:g}, {target:g}", f"{truth:.3f}"]
    for name in _METHOD.estimators:
        errors = np.abs([one[name]["v_target"] / truth - 1 for one in summaries])
        low, high = np.transpose([one[name]["interval"] for one in summaries])
        cells += [f"{np.median(errors):.1%}", (errors < 0.05).sum(), ((low <= truth) & (truth <= high)).sum()]
    return f"| {' | '.join(map(str, cells))} | {sum(bool(one['warnings']) for one in summaries)} |"


if __name__ == "__main__":
    each = " | ".join(f"{name}: median error | Within 5% | Covered" for name in _METHOD.estimators)
    print(f"| ε of the logs, the target | Value | {each} | Warned |\n" + "|---" * 9 + "|")
    for chances in _CHANCES:
        print(row(Lake(), *chances), flush=True)
