"""`python -m benchmarks.ope.ranking [TASK ...]`: dm's order of five policies, against real rollouts."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.process import DISTRL, run

# The config, and the steps after which its policies are taken.
TASKS = {
    "CartPole": (["env=CartPole-v1"], [1, 2500, 4500, 6500, 10_500]),
    "Pendulum": (["env=Pendulum-v1"], [10_000, 30_000, 45_000, 60_000, 120_000]),
}
_EPISODES = 300
_LOGGERS = {"middle": 2, "worst": 0}  # ranks among the five, from the worst


def record(policy: Path, seed: int) -> Path:
    path = policy / f"episodes-{seed}"
    options = ["--stochastic", "--episodes", str(_EPISODES), "--seed", str(seed), "--record", str(path)]
    run([*DISTRL, "eval", str(policy), *options])
    return path


def ope(logs: Path, policies: list[Path], estimator: str) -> dict:
    named = [word for policy in policies for word in ("--policy", str(policy))]
    return json.loads(run([*DISTRL, "ope", str(logs), *named, "--estimator", estimator, "--json"]).stdout)


def measure(task: str, home: Path) -> None:
    config, lengths = TASKS[task]
    policies = [home / str(steps) for steps in lengths]
    for policy in policies:
        run([*DISTRL, "train", *config, "deterministic=true", f"steps={policy.name}", f"run_dir={policy}"])
    truth = np.array([ope(record(one, 10_000), [one], "is")["is"]["v_behavior"] for one in policies])
    print(f"| {task}, rollouts | {' | '.join(f'{value:.1f}' for value in truth)} | | |", flush=True)
    for name, rank in _LOGGERS.items():
        found = ope(record(policies[truth.argsort()[rank]], 0), policies, "dm")
        by_policy = {one["policy"]: one["dm"] for one in found["ranking"] + found["unranked"]}
        estimates = [by_policy[str(policy)] for policy in policies]
        values = np.array([one["v_target"] for one in estimates], float)
        ranks = [one[~np.isnan(values)].argsort().argsort() for one in (truth, values)]
        spans = [(one["interval"], x) for one, x in zip(estimates, truth, strict=True) if one["interval"]]
        covered = f"{sum(low <= x <= high for (low, high), x in spans)} of {len(spans)}"
        cells = " | ".join("withheld" if np.isnan(value) else f"{value:.1f}" for value in values)
        print(
            f"| dm, from the {name}'s logs | {cells} | {np.corrcoef(ranks)[0, 1]:.2f} | {covered} |",
            flush=True,
        )


if __name__ == "__main__":
    print(
        "| Discounted return | 1 | 2 | 3 | 4 | 5 | Rank correlation | In dm's interval |\n" + "|---" * 8 + "|"
    )
    for chosen in sys.argv[1:] or TASKS:
        with tempfile.TemporaryDirectory() as directory:
            measure(chosen, Path(directory))
