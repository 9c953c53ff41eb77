"""Runs both sides of W9 or G4 in alternation."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.process import DISTRL, run
from benchmarks.works import BatchedWork

_LOCOMOTION = replace(BatchedWork(), hidden=(512, 256, 128), warm_up_updates=2, updates=5)
_SEEDS = 5


class BatchedResult(NamedTuple):
    rate: float  # in steps a second
    early_return: float  # after the warm-up
    last_return: float
    peak_mib: float


def distrl(work: BatchedWork, device: str, seed: int) -> BatchedResult:
    settings = {
        "env": "examples.tensor_cartpole:TensorCartPole",
        "envs_per_actor": work.envs,
        "network.hidden": list(work.hidden),
        "ppo.rollout_length": work.rollout_length,
        "ppo.batch_size": work.batch_size,
        "ppo.epochs": work.epochs,
        "ppo.minibatch_size": work.batch_size // work.minibatches,
        "ppo.desired_kl": work.desired_kl,
        "ppo.entropy_weight": work.entropy_weight,
        "device": device,
        "seed": seed,
    }
    scores = []
    for updates in (work.warm_up_updates, work.updates):
        with tempfile.TemporaryDirectory() as run_dir:
            given = settings | {"run_dir": run_dir, "steps": updates * work.batch_size}
            arguments = (f"{key}={value}" for key, value in given.items())
            outcome = run([*DISTRL, "train", "ppo-locomotion", *arguments])
            played = run([*DISTRL, "eval", run_dir, "--episodes", str(work.envs), "--json"])
            scores.append(json.loads(played.stdout)["mean_return"])
            rows = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
    first = next(row for row in rows if row["updates"] >= work.warm_up_updates)
    steps, seconds = (rows[-1][name] - first[name] for name in ("env_steps", "run_seconds"))
    return BatchedResult(steps / seconds, *scores, outcome.peak_mib)


def rsl_rl(
    python: str, work: BatchedWork, device: str, threads: int, seed: int, *flags: str
) -> BatchedResult:
    arguments = map(str, (seed, threads, work.warm_up_updates, work.updates, device, list(work.hidden)))
    outcome = run([python, "-m", "benchmarks.batched.peer", *arguments, *flags])
    return BatchedResult(*json.loads(outcome.stdout.splitlines()[-1]), outcome.peak_mib)


def measure_batched(python: str, repeats: int | None) -> None:
    """W9, and once the same with the network of a walking robot."""
    for work, seeds in ((BatchedWork(), range(10, 10 + (repeats or _SEEDS))), (_LOCOMOTION, [10])):
        peer = partial(rsl_rl, python, work, "cpu")
        sides: dict[str, Callable[[int], BatchedResult]] = {
            "distrl": partial(distrl, work, "cpu"),
            "rsl_rl, 2 threads": partial(peer, 2),
            "rsl_rl, 2 threads, torch.compile": lambda seed, peer=peer: peer(2, seed, "--compiled"),
        }
        results: dict[str, list[BatchedResult]] = {side: [] for side in sides}
        for seed in seeds:
            for side, run_side in sides.items():
                results[side].append(run_side(seed))
        _report(work, results)


def _report(work: BatchedWork, results: dict[str, list[BatchedResult]]) -> None:
    rates = {side: median(one.rate for one in runs) for side, runs in results.items()}
    best = max(rate for side, rate in rates.items() if side.startswith("rsl_rl"))
    print(f"\n| W9, {list(work.hidden)} | Steps/s | Range | vs rsl_rl | Peak MiB | Return after ", end="")
    print(f"{work.warm_up_updates} updates | After {work.updates} |\n" + "|---" * 7 + "|")
    for side, runs in results.items():
        own, early, last, peaks = zip(*runs, strict=True)
        print(
            f"| {side} | {rates[side]:,.0f} | {min(own):,.0f} to {max(own):,.0f} | {rates[side] / best:.2f} "
            f"| {median(peaks):.0f} | {fmean(early):.0f} | {fmean(last):.0f} |"
        )
    sys.stdout.flush()
