"""`python -m benchmarks.ranked`: ranked rewards against raw ones, on bin packing."""

import json
import subprocess
import tempfile
from statistics import fmean

from benchmarks.process import DISTRL, run
from benchmarks.scores.trial import SEEDS

_EPISODES = 500  # the same ones for every policy
_SIDES = {"Ranked": [], "Raw": ["alphazero.ranked_rewards=false"], "Untrained": ["steps=1"]}


def returns(keys: list[str], seed: int) -> list[float]:
    """With search, and of the network alone."""
    with tempfile.TemporaryDirectory() as run_dir:
        train = [*DISTRL, "train", "alphazero-binpacking", *keys, f"seed={seed}", f"run_dir={run_dir}"]
        # A run without an update fails, but it is saved.
        subprocess.run(train, stdout=subprocess.DEVNULL, check=keys != _SIDES["Untrained"])
        command = [*DISTRL, "eval", run_dir, "--episodes", str(_EPISODES), "--json"]
        evaluations = [run([*command, *more]) for more in ([], ["--simulations", "0"])]
    return [json.loads(evaluation.stdout)["mean_return"] for evaluation in evaluations]


if __name__ == "__main__":
    print(
        "| Rewards | With search, by seed | Mean | The network alone, by seed | Mean |\n|---|---|---|---|---|"
    )
    for side, keys in _SIDES.items():
        columns = zip(*(returns(keys, seed) for seed in range(SEEDS)), strict=True)
        cells = (f"{', '.join(f'{one:.3f}' for one in column)} | {fmean(column):.3f}" for column in columns)
        print(f"| {side} | {' | '.join(cells)} |", flush=True)
