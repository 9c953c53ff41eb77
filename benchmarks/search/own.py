"""distrl's side: an actor's whole work of filling fragments, with no learner."""

import sys

import numpy as np

from benchmarks.search.method import WORK, Timed, layers, report, seed_and_hidden
from distrl.actor.rollout import Rollout
from distrl.agent.resolution import Request
from distrl.config.sources import from_command_line
from distrl.core.parameters import Parameters, Weights
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch


def parameters(seed: int, hidden: list[int]) -> Parameters:
    named = {"value_moments": np.zeros(2), "so_far_scaling": np.zeros((2, 2)), "temperature": np.ones(())}
    named |= dict.fromkeys(("ranked_threshold", "priming"), np.zeros(()))
    for index, (weight, bias) in enumerate(layers(seed, hidden)):
        named |= {f"policy.layers.{index}.weight": weight.T, f"policy.layers.{index}.bias": bias}
    flat = np.concatenate([one.ravel() for one in named.values()], dtype=np.float32)
    return Parameters(0, Weights(flat, {name: one.shape for name, one in named.items()}), {})


def main(seed: int, hidden: list[int], search: str) -> None:
    keys = {
        "env": "distrl/ConnectFour-v0",
        "algorithm": "alphazero",
        "envs_per_actor": WORK.games,
        "network.hidden": hidden,
        "alphazero.search": search,
        "alphazero.simulations": WORK.simulations,
        "alphazero.reuse_subtree": False,
        "alphazero.rollout_length": 2,
    }
    request = Request(from_command_line([f"{key}={value}" for key, value in keys.items()]))
    rollout = Rollout(request.new_run, request.spaces, seed, Stopwatch(*ACTOR_PHASES))
    rollout.load(parameters(seed, hidden))
    network = rollout._acting.network.start = Timed(rollout._acting.network.start)
    report(lambda: rollout.collect().steps, network)


if __name__ == "__main__":
    main(*seed_and_hidden(), sys.argv[3])
