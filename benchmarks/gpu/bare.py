"""`python -m benchmarks.gpu.bare simulator|learner|sb3 DEVICE SECONDS`: steps a second on Pong."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.works import RateWork

# The sizes of `ppo-atari`.
ENVS, ROLLOUT_LENGTH, EPOCHS, MINIBATCH = 64, 32, 4, 256


def rate(call: Callable[[], object], steps: float, seconds: float) -> float:
    call()
    started, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        call()
        calls += 1
    return calls * steps / elapsed


def simulator(device: str, seconds: float) -> float:
    """Random play, with a thread on every core."""
    from ale_py import AtariVectorEnv

    envs = AtariVectorEnv("pong", ENVS, num_threads=len(os.sched_getaffinity(0)), stack_num=1)
    envs.reset(seed=0)
    rng = np.random.default_rng(0)
    return rate(lambda: envs.step(rng.integers(6, size=ENVS)), ENVS, seconds)


def learner(device: str, seconds: float) -> float:
    """Both passes and Adam on frames that are there: bfloat16, channels last, and on a GPU a graph."""
    layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3), nn.Linear(3136, 512)]
    body = [part for layer in layers for part in (layer, nn.ReLU())]
    network = nn.Sequential(*body[:6], nn.Flatten(), *body[6:], nn.Linear(512, 7))
    network.to(device, memory_format=torch.channels_last)
    frames = torch.randint(256, (MINIBATCH, 84, 84, 4), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)
    adam = torch.optim.Adam(network.parameters(), 1e-6, fused=True, capturable=device == "cuda")

    def step() -> None:
        adam.zero_grad()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            network(frames.bfloat16() / 255).float().square().mean().backward()
        adam.step()

    if device == "cpu":
        return rate(step, MINIBATCH / EPOCHS, seconds)
    torch.backends.cudnn.benchmark = True
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def epochs() -> None:
        for _ in range(EPOCHS):
            graph.replay()
        torch.cuda.synchronize()

    return rate(epochs, MINIBATCH, seconds)


def sb3(device: str, seconds: float) -> float:
    from stable_baselines3 import PPO

    from benchmarks.peer import ppo_rate

    sizes = ENVS, ROLLOUT_LENGTH, EPOCHS, MINIBATCH
    work = RateWork("Pong", *sizes, False, 1, is_atari=True, warm_up_seconds=0.01, measured_seconds=seconds)
    return ppo_rate(partial(PPO, device=device), work, 0)["value"]


if __name__ == "__main__":
    print(
        {"simulator": simulator, "learner": learner, "sb3": sb3}[sys.argv[1]](sys.argv[2], float(sys.argv[3]))
    )
