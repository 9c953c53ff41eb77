"""`make bench`: distrl beside its peers, one at a time, in alternation."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.process import DISTRL, run
from benchmarks.search.compare import measure_search
from benchmarks.works import RATE_WORKS, SOLVE_SEEDS, SOLVED_RETURN, RateWork, ReplayWork

_REPEATS = 3


class Result(NamedTuple):
    value: float  # steps per second, or for W4 seconds
    peak_mib: float
    mean_return: float


Side = Callable[[int], Result]  # from a seed


def distrl_config(work: RateWork | ReplayWork) -> tuple[list[str], dict[str, Any]]:
    """A preset, if there is one, and the keys on top of it."""
    if isinstance(work, ReplayWork):
        sizes = {"network.hidden": list(work.hidden), "ddpg.batch_size": work.batch_size}
        return [], {"env": work.env, "algorithm": "ddpg", "actors": 1, "ddpg.updates_per_step": 1, **sizes}
    return ["ppo-atari"] if work.is_atari else [], {
        "env": f"atari:{work.env}" if work.is_atari else work.env,
        "actors": work.actors,
        "envs_per_actor": work.envs // work.actors,
        "normalize_observations": work.normalize,
        "ppo.rollout_length": work.rollout_length,
        "ppo.epochs": work.epochs,
        "ppo.minibatch_size": work.minibatch_size,
    }


def distrl_rate(work: RateWork | ReplayWork, seed: int, **overrides: Any) -> Result:
    preset, keys = distrl_config(work)
    keys |= {"steps": 10**9, "seed": seed, **overrides}
    with tempfile.TemporaryDirectory() as run_dir:

        def steady_rows() -> list[dict[str, Any]]:
            path = Path(run_dir, "metrics.jsonl")
            rows = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
            return [
                row for row in rows if row["run_seconds"] - rows[0]["run_seconds"] >= work.warm_up_seconds
            ]

        def span(rows: list[dict[str, Any]], name: str) -> float:
            return rows[-1][name] - rows[0][name] if rows else 0.0

        arguments = [f"{key}={value}" for key, value in keys.items()]
        command = [*DISTRL, "train", *preset, f"run_dir={run_dir}", *arguments]
        outcome = run(command, enough=lambda: span(steady_rows(), "run_seconds") >= work.measured_seconds)
        rows = steady_rows()
    rate = span(rows, "env_steps") / span(rows, "run_seconds")
    return Result(rate, outcome.peak_mib, rows[-1].get("mean_return") or math.nan)


def distrl_solve(device: str, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as run_dir:
        outcome = run(
            [*DISTRL, "train", "ppo-cartpole", f"seed={seed}", f"device={device}", f"run_dir={run_dir}"]
        )
        summary = json.loads(Path(run_dir, "summary.json").read_text())
    return Result(outcome.seconds, outcome.peak_mib, summary["mean_return"])


def peer(python: str, library: str, work: str, threads: int, device: str, seed: int) -> Result:
    outcome = run([python, "-m", "benchmarks.peer", library, work, str(threads), device, str(seed)])
    report = json.loads(outcome.stdout.splitlines()[-1])
    return Result(report.get("value", outcome.seconds), outcome.peak_mib, report["mean_return"])


def bound(module: str, work: str, seed: int) -> Result:
    outcome = run([sys.executable, "-m", f"benchmarks.{module}", work, str(seed)])
    return Result(float(outcome.stdout), outcome.peak_mib, mean_return=math.nan)


def importing_torch(_: int) -> Result:
    outcome = run([sys.executable, "-c", "import os, torch; os._exit(0)"])
    return Result(outcome.seconds, outcome.peak_mib, mean_return=math.nan)


def own_sides(work: RateWork | ReplayWork | None, device: str) -> dict[str, Side]:
    """The peers compute in float32, so the first side does."""
    if work is None:
        return {"distrl": partial(distrl_solve, device)}
    rate = partial(distrl_rate, work, device=device, precision="float32")
    if isinstance(work, RateWork) and work.is_atari:
        sides = {"distrl": rate, "distrl, precision=auto": partial(rate, precision="auto")}
        if device != "cpu":
            sides["distrl, acting on the GPU too"] = partial(rate, precision="auto", actor_device=device)
        return sides
    if device != "cpu":
        return {"distrl": rate, "distrl, no graph": partial(rate, compile="eager")}
    rate(0, compile="native")  # fills the cache, as an earlier run here would have
    return {"distrl": rate, "distrl, no compiler": partial(rate, compile="traced")}


def measure(name: str, python: str, device: str) -> None:
    work = RATE_WORKS.get(name)
    sides = own_sides(work, device) | {
        "SB3, 1 thread": partial(peer, python, "sb3", name, 1, device),
        "SB3, 2 threads": partial(peer, python, "sb3", name, 2, device),
        "SBX": partial(peer, python, "sbx", name, 1, device),  # JAX chooses its own threads
    }
    if work is None:
        sides["Importing torch"] = importing_torch
    elif isinstance(work, RateWork) and work.simulator_bound:
        sides["Bare simulator, 1 core"] = partial(bound, "simulator", name)
    elif device == "cpu":
        sides["Arithmetic floor"] = partial(bound, "arithmetic", name)
    results: dict[str, list[Result]] = {side: [] for side in sides}
    for seed in range(_REPEATS if work else SOLVE_SEEDS):
        for side, run_side in sides.items():
            results[side].append(run_side(seed))
    report(name, results)


def report(name: str, results: dict[str, list[Result]]) -> None:
    is_rate = name in RATE_WORKS
    medians = {side: Result(*map(median, zip(*runs, strict=True))) for side, runs in results.items()}
    speeds = {side: result.value if is_rate else 1 / result.value for side, result in medians.items()}
    best_sb3 = max(speed for side, speed in speeds.items() if side.startswith("SB3"))
    unit, form = ("Steps/s", ",.0f") if is_rate else ("Seconds", ".1f")
    print(f"\n| {name} | {unit} | Range | vs SB3 | vs SBX | Peak MiB | Return |\n" + "|---" * 7 + "|")
    for side, result in medians.items():
        values = [one.value for one in results[side]]
        unsolved = 0 if is_rate else sum(one.mean_return < SOLVED_RETURN for one in results[side])
        mean_return = "" if math.isnan(result.mean_return) else f"{result.mean_return:.0f}"
        print(
            f"| {side} | {result.value:{form}} | {min(values):{form}} to {max(values):{form}} "
            f"| {speeds[side] / best_sb3:.2f} | {speeds[side] / speeds['SBX']:.2f} | {result.peak_mib:.0f} "
            f"| {mean_return}{f' ({unsolved} unsolved)' if unsolved else ''} |",
            flush=True,
        )


def require_gpu(peers: str) -> None:
    """SB3 would quietly take the CPU."""
    for python in (sys.executable, peers):
        if subprocess.run([python, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
            sys.exit(f"The torch of {python} finds no CUDA device. Without a GPU, run `make bench`.")


def main() -> None:
    known = sorted([*RATE_WORKS, "W4", "W5"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has the peers installed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the learners")
    parser.add_argument("works", nargs="*", default=known, help=f"any of {', '.join(known)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(known):
        parser.error(f"unknown works {sorted(unknown)}; choose from {known}")
    if arguments.device == "cuda":
        require_gpu(arguments.peers)
    for name in arguments.works:
        if name != "W5":
            measure(name, arguments.peers, arguments.device)
        elif arguments.device == "cpu":  # a search runs on the actors' CPUs
            measure_search(arguments.peers)


if __name__ == "__main__":
    main()
