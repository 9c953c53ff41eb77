"""`python -m benchmarks.ope.fitting PYTHON`: gradient steps per second, beside d3rlpy's FQE in PYTHON.

Each side fits one network to the same 100,000 steps. `SIDE ACTIONS WIDTH BATCH THREADS` runs one of them.
"""

import sys
import time
from collections.abc import Callable
from statistics import median

import numpy as np

_EPISODES, _LENGTH, _OBSERVED = 500, 200, 4
_WARM_UP, _UPDATES, _REPEATS = 200, 2000, 3
_WORKS = [(actions, *size) for size in ((64, 256), (256, 100)) for actions in ("discrete", "continuous")]


def logs(is_discrete: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng, steps = np.random.default_rng(0), _EPISODES * _LENGTH
    obs = rng.normal(size=(steps, _OBSERVED)).astype(np.float32)
    action = (
        rng.integers(2, size=(steps, 1)) if is_discrete else rng.uniform(-1, 1, (steps, 1)).astype(np.float32)
    )
    return obs, action, -np.square(obs[:, 0] - action[:, 0]).astype(np.float32)


def own(is_discrete: bool, width: int, batch: int, threads: int) -> Callable[[int], object]:
    """Each call also does what `distrl ope` does before it fits: the policy's actions, and the features."""
    import torch

    from distrl.compute.device import computing_on
    from distrl.datasets.episodes import Episodes
    from distrl.ope.callables import callable_target
    from distrl.ope.models.fqe import UPDATES_PER_ITERATION, FittedQ
    from distrl.ope.problem import Problem

    class OneNetwork(Problem):
        fold = np.ones(_EPISODES * _LENGTH, int)  # so that the only network, 0, trains on every step

    obs, action, reward = logs(is_discrete)
    lengths, is_cut = np.full(_EPISODES, _LENGTH), np.ones(_EPISODES, bool)
    episodes = Episodes(
        "logs", range(_EPISODES), lengths, is_cut, {"obs": obs}, action * 1.0, reward.astype(float)
    )
    sizes = (_OBSERVED, width), (width, width), (width, 1 + is_discrete)
    first, second, last = (torch.nn.Linear(*pair) for pair in sizes)
    network = torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU(), last).requires_grad_(False)

    def policy(observations: np.ndarray) -> torch.Tensor:
        output = network(torch.from_numpy(observations))
        return output.argmax(1) if is_discrete else output.tanh()

    def fit(updates: int) -> None:
        with computing_on("cpu", threads):
            target = callable_target(policy, episodes, batched=True)
            problem = OneNetwork(target, 0.99, 1, np.random.default_rng(0))
            fitted = FittedQ(problem, (width, width), batch)
            for _ in range(updates // UPDATES_PER_ITERATION):
                fitted.iterate(1e-3)

    return fit


def peer(is_discrete: bool, width: int, batch: int, threads: int) -> Callable[[int], object]:
    import d3rlpy
    import torch

    torch.set_num_threads(threads)
    obs, action, reward = logs(is_discrete)
    timeouts = np.arange(len(obs)) % _LENGTH == _LENGTH - 1
    dataset = d3rlpy.dataset.MDPDataset(obs, action, reward, np.zeros(len(obs)), timeouts)
    encoder = d3rlpy.models.VectorEncoderFactory([width, width])
    if is_discrete:
        policy, kind = d3rlpy.algos.DQNConfig(encoder_factory=encoder).create(), d3rlpy.ope.DiscreteFQE
    else:
        policy, kind = d3rlpy.algos.DDPGConfig(actor_encoder_factory=encoder).create(), d3rlpy.ope.FQE
    policy.build_with_dataset(dataset)
    config = d3rlpy.ope.FQEConfig(encoder_factory=encoder, batch_size=batch, learning_rate=1e-3)
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    return lambda updates: kind(policy, config).fit(dataset, updates, updates, **quiet)


def compare(python: str) -> None:
    from benchmarks.process import run

    sides = [(sys.executable, "own", 1), (python, "peer", 1), (python, "peer", 2)]
    print(
        "| Actions | Network, batch | distrl | Range | d3rlpy, 1 thread | 2 threads | Ratio |\n"
        + "|---" * 7
        + "|"
    )
    for work in _WORKS:
        commands = [[exe, "-m", __spec__.name, side, *map(str, (*work, n))] for exe, side, n in sides]
        rates = [[float(run(one).stdout.splitlines()[-1]) for one in commands] for _ in range(_REPEATS)]
        ours = [one[0] for one in rates]
        mine, *theirs = map(median, zip(*rates, strict=True))
        print(
            f"| {work[0]} | {work[1]}x{work[1]}, {work[2]} | {mine:,.0f} | "
            f"{min(ours):,.0f} to {max(ours):,.0f} | "
            f"{theirs[0]:,.0f} | {theirs[1]:,.0f} | {mine / max(theirs):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) == 2:
        compare(sys.argv[1])
    else:
        run_updates = {"own": own, "peer": peer}[sys.argv[1]](
            sys.argv[2] == "discrete", *map(int, sys.argv[3:])
        )
        run_updates(_WARM_UP)
        started = time.perf_counter()
        run_updates(_UPDATES)
        print(_UPDATES / (time.perf_counter() - started))
