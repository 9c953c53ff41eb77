"""`python -m benchmarks.simulator WORK SEED`: the steps per second of one bare environment on one core."""

import itertools
import sys
import time

from benchmarks.works import RATE_WORKS, RateWork
from distrl.envs.source import EnvSource


def rate(work: RateWork, seed: int) -> float:
    env = EnvSource(work.env, {}).single()  # as an actor makes it
    env.reset(seed=seed)
    env.action_space.seed(seed)
    actions = itertools.cycle([env.action_space.sample() for _ in range(1000)])  # sampling is not its cost
    started, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < work.measured_seconds:
        _, _, terminated, truncated, _ = env.step(next(actions))
        if terminated or truncated:
            env.reset()
        steps += 1
    return steps / seconds


if __name__ == "__main__":
    print(rate(RATE_WORKS[sys.argv[1]], int(sys.argv[2])))
