"""`python -m benchmarks.curriculum [SEED ...]`: a maze with a curriculum, without it, and across a kill."""

import subprocess
import sys
import tempfile

import distrl
from examples.maze import LAST_LEVEL, SETTINGS

_SEEDS = (1, 2, 3, 4, 5)  # the example's settings were chosen on 0 and 100
_EPISODES = 100
_KILLED_AT = "Level 4 "
_CURRICULUM = "from examples.maze import *; train_with_curriculum(seed={}, run_dir={!r})"


def without_curriculum(seed: int, run_dir: str) -> None:
    distrl.train(**SETTINGS, seed=seed, run_dir=run_dir)


def with_curriculum(seed: int, run_dir: str) -> None:
    subprocess.run(_command(seed, run_dir), stdout=subprocess.DEVNULL, check=True)


def killed_and_resumed(seed: int, run_dir: str) -> None:
    with subprocess.Popen(_command(seed, run_dir), stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout
        if not any(line.startswith(_KILLED_AT) for line in script.stdout):
            raise SystemExit(f"Seed {seed} ended before it could be killed.")
        script.kill()
    with_curriculum(seed, run_dir)


def _command(seed: int, run_dir: str) -> list[str]:
    return [sys.executable, "-c", _CURRICULUM.format(seed, run_dir)]


if __name__ == "__main__":
    seeds = list(map(int, sys.argv[1:])) or _SEEDS
    print(f"Success rate from S, over {_EPISODES} episodes with sampled actions.\n")
    print(f"| Run | {' | '.join(f'Seed {seed}' for seed in seeds)} |\n|---|{'---|' * len(seeds)}")
    for train in (without_curriculum, with_curriculum, killed_and_resumed):
        rates = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as run_dir:
                train(seed, run_dir)
                hardest = {"level": LAST_LEVEL}
                played = distrl.evaluate(run_dir, env_args=hardest, episodes=_EPISODES, stochastic=True)
            rates.append(f"{played['success_rate']:.2f}")
        print(f"| {train.__name__.replace('_', ' ').capitalize()} | {' | '.join(rates)} |", flush=True)
