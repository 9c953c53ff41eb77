"""`python -m benchmarks.learning [NAME ...]`: learning checks too long for tests, each beside a control."""

import sys
from math import inf
from statistics import fmean

import gymnasium as gym

from benchmarks.scores.trial import SEEDS, score

_EPISODES = 100
_MINATAR = "env=minatar.gym:BaseEnv env_args.game=breakout"
_SHORT_SIGHT = "gamma=0.9"  # an episode of simple_spread has 25 steps
_BLIND = "env=benchmarks.learning:blind_cartpole steps=1e5 deterministic=true"
_TAXI = (
    "env=Taxi-v4 steps=8e4 deterministic=true ppo.epochs=4 ppo.minibatch_size=512 "
    "ppo.learning_rate.start=4e-3 ppo.learning_rate.end=4e-4"
)

# `steps=1` makes one update. simple_spread has three agents, so a lone one gets a third of the steps.
CHECKS = {
    "attention": ("examples/attention.yaml deterministic=true", _BLIND),
    "breakout": (f"{_MINATAR} steps=1e6", f"{_MINATAR} steps=1"),
    "simple_spread": (
        f"env=mpe2.simple_spread_v4:parallel_env {_SHORT_SIGHT} central_critic=false steps=4.5e5",
        f"env=benchmarks.controls:LoneAgent {_SHORT_SIGHT} steps=1.5e5",
    ),
    "memory": (f"{_BLIND} network.memory=32 network.shared=true", _BLIND),
    "pendulum": ("ddpg-pendulum", "ddpg-pendulum steps=1100 ddpg.learning_rate=1e-12"),
    "taxi": (_TAXI, f"{_TAXI} action_mask=none"),
}
# Where a task has a known solution: what the trained runs' mean must exceed, and the control's stay below.
BOUNDS = {"attention": (300, 80), "memory": (300, 80), "pendulum": (-250, -900), "taxi": (-20, -60)}


def blind_cartpole():
    positions = gym.spaces.Box(-5, 5, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda state: state[::2], positions)


def blind_pendulum():
    angle = gym.spaces.Box(-1, 1, (2,))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda state: state[:2], angle)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(CHECKS):
        sys.exit(f"Unknown checks {sorted(unknown)}; choose from {list(CHECKS)}.")
    failed = []
    for name in names or CHECKS:
        configs = CHECKS[name]
        print(name, flush=True)
        trained, control = ([score(one.split(), seed, _EPISODES) for seed in range(SEEDS)] for one in configs)
        print(f"mean {fmean(trained):.1f}, control {fmean(control):.1f}", flush=True)
        least, most = BOUNDS.get(name, (-inf, inf))
        if min(trained) <= max(control) or fmean(trained) <= least or fmean(control) >= most:
            failed.append(name)
    if failed:
        sys.exit(f"A seed did not beat the control, or a mean is out of bounds: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
