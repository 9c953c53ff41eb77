"""`make bench-scaling`: time and memory at ten times the work. Fails if either grows faster than that."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.process import DISTRL, run

_FACTOR, _REPEATS = 10, 3
_TIME_NOISE, _MEMORY_NOISE_MIB = 1.2, 5
_PPO = "env=CartPole-v1 ppo.epochs=4 ppo.minibatch_size=2048"
_LEAST = f"{_PPO} envs_per_actor=1 steps=2000"  # its memory is Python's and torch's


def _replay(size: int) -> str:
    """Fills it twice over, with an update for every thousand steps."""
    return (
        f"env=Pendulum-v1 algorithm=ddpg envs_per_actor=64 ddpg.replay_size={size} steps={2 * size} "
        "ddpg.updates_per_step=0.001 ddpg.prioritized=true"
    )


# The same run at one and at ten times its size.
PAIRS = {
    "environments": [f"{_PPO} envs_per_actor={envs} steps={envs * 128 * 12}" for envs in (64, 640)],
    "steps": [f"{_PPO} envs_per_actor=64 steps={steps}" for steps in (98_304, 983_040)],
    "replay": [_replay(size) for size in (10_000, 100_000)],
    "parameters": [  # 138,000 and 1,380,000
        f"{_PPO} envs_per_actor=64 steps=32768 network.hidden=[{width},{width}]" for width in (259, 827)
    ],
}


class Cost(NamedTuple):
    seconds: float  # from the first step to the last
    peak_mib: float


def cost(arguments: str) -> Cost:
    with tempfile.TemporaryDirectory() as run_dir:
        outcome = run(
            [*DISTRL, "train", *arguments.split(), "actors=1", "compile=traced", f"run_dir={run_dir}"]
        )
        summary = json.loads(Path(run_dir, "summary.json").read_text())
    return Cost(summary["env_steps"] / summary["steps_per_second"], outcome.peak_mib)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(PAIRS):
        sys.exit(f"Unknown sizes {sorted(unknown)}; choose from {list(PAIRS)}.")
    least_mib, failed = cost(_LEAST).peak_mib, []
    print(f"The least run takes {least_mib:.0f} MiB.\n")
    print("| Ten times the | Seconds | Ratio | MiB above the least run |\n|---|---|---|---|")
    for name in names or PAIRS:
        rounds = [[cost(arguments) for arguments in PAIRS[name]] for _ in range(_REPEATS)]
        small, large = (Cost(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True))
        ratio = large.seconds / small.seconds
        small_mib, large_mib = small.peak_mib - least_mib, large.peak_mib - least_mib
        print(
            f"| {name} | {small.seconds:.1f} to {large.seconds:.1f} | {ratio:.1f} "
            f"| {small_mib:.0f} to {large_mib:.0f} |",
            flush=True,
        )
        if ratio > _FACTOR * _TIME_NOISE or large_mib > _FACTOR * max(small_mib, _MEMORY_NOISE_MIB):
            failed.append(name)
    if failed:
        sys.exit(f"Time or memory grows faster than the {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
