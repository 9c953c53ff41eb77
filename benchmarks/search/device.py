"""G5: the actors of `alphazero-connect4-gpu` with no learner, beside their network alone at the same batch.

    python -m benchmarks.search.device --device cuda --seconds 10 [KEY=VALUE ...]

The bare network is the same graph, replayed on inputs that are already on the device. A simulation that ends
at a finished game which the tree already holds needs no network, so the share can exceed 1.
`evaluations_per_second` counts only the positions that the network evaluated.
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import numpy as np
import torch

from distrl.actor.rollout import Rollout
from distrl.agent.resolution import Request
from distrl.agent.spec import AgentSpec
from distrl.algorithms.alphazero.acting import AlphaZeroActing
from distrl.algorithms.alphazero.planner import tree_parts
from distrl.compute.device import computing_on
from distrl.compute.step import CompiledStep
from distrl.config.sources import from_command_line
from distrl.core.interfaces import Hardware
from distrl.core.parameters import Parameters, Weights
from distrl.learner.state import TrainState
from distrl.networks.torch_acting import CpuTower, DeviceTowers
from distrl.networks.tower import acting_dtype, frozen_tower
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

_ON_A_CPU = "actors=1", "envs_per_actor=16", "alphazero.rollout_length=1"
_WARM_UP_SECONDS = 5.0  # games reach their ends, and the batch sizes that this brings get their graphs
_BARE_SECONDS = 2.0
_MOST_START_SECONDS = 120


def resolved(keys: list[str]):
    request = Request(from_command_line(["alphazero-connect4-gpu", "device=cpu", *keys]))
    return request.new_run, request.spaces


def join(barrier) -> None:
    global _barrier
    _barrier = barrier
    torch.set_num_threads(1)


def play(keys: list[str], parameters: Parameters, seed: int, seconds: float) -> np.ndarray:
    """One actor's steps and evaluated positions in the `seconds` that all actors share."""
    predict, evaluated = AlphaZeroActing.predict, 0

    def counting(acting, inputs, so_far):
        nonlocal evaluated
        evaluated += len(inputs["obs"])
        return predict(acting, inputs, so_far)

    AlphaZeroActing.predict = counting
    try:
        rollout = Rollout(*resolved(keys), seed, Stopwatch(*ACTOR_PHASES))
        rollout.load(parameters)
        rollout.collect()  # compiles
    except BaseException:
        _barrier.abort()
        raise
    _barrier.wait(_MOST_START_SECONDS)
    times, steps, positions = [time.monotonic()], [0], [evaluated]
    start = times[0] + _WARM_UP_SECONDS
    with closing(rollout):
        # One fragment more, so that no actor has the device to itself while it is timed.
        while len(times) < 2 or times[-2] < start + seconds:
            steps.append(steps[-1] + rollout.collect().steps)
            positions.append(evaluated)
            times.append(time.monotonic())
    return np.diff([np.interp([start, start + seconds], times, one) for one in (steps, positions)])[:, 0]


@torch.no_grad()
def bare_rate(config, spaces, weights: Weights, device: torch.device, batch: int) -> float:
    inputs = AgentSpec(config, spaces, 1).views.inputs
    dtype = acting_dtype(config.precision, device)
    tower = frozen_tower(inputs, spaces.layout.size + 1, config.network, dtype=dtype)
    acting = CpuTower(tower) if device.type == "cpu" else DeviceTowers([tower], device, "eager")
    acting.load(weights.named(), "policy")  # leaves the tower in the form that actors compute with
    boards = (torch.rand(batch, *inputs.acting["obs"].shape, device=device) < 0.2).float()
    mode = "eager" if device.type == "cpu" else "traced"
    step = CompiledStep(lambda obs: tower.step({"obs": obs})[0], (boards,), mode)
    for seconds in (0.5, _BARE_SECONDS):
        step().cpu()
        started, calls = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for _ in range(1 if device.type == "cpu" else 100):
                output, calls = step(), calls + 1
            output.cpu()  # waits for the device
    return calls * batch / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("keys", nargs="*", help="change the preset")
    options = parser.parse_args()
    is_cpu = options.device == "cpu"
    keys = [f"actor_device={options.device}", *(_ON_A_CPU if is_cpu else ()), *options.keys]
    config, spaces = resolved(keys)
    with closing(TrainState(config, spaces, Hardware("cpu", "eager"), None)) as state:
        first = state.parameters
        parameters = Parameters(0, Weights(first.weights.flat, first.weights.layout), first.statistics)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(config.actors, context, join, (context.Barrier(config.actors),)) as pool:
        plays = [
            pool.submit(play, keys, parameters, actor << 17, options.seconds)
            for actor in range(config.actors)
        ]
        steps, positions = sum(one.result() for one in plays)
    rate = steps * config.algorithm_settings.simulations / options.seconds
    batch = -(-config.envs_per_actor // tree_parts(not is_cpu, config.envs_per_actor))
    with computing_on(options.device, 1):
        bare = bare_rate(config, spaces, parameters.weights, torch.device(options.device), batch)
    figures = {"simulations_per_second": rate, "bare_rate": bare, "share": rate / bare, "batch": batch}
    print(
        json.dumps(figures | {"evaluations_per_second": positions / options.seconds, "actors": config.actors})
    )


if __name__ == "__main__":
    main()
