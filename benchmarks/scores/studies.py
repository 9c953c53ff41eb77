"""The runs that `make scores` makes, and the figures that stand beside them."""

from typing import NamedTuple

from benchmarks.scores.trial import SEEDS, Judge


class Case(NamedTuple):
    label: str
    arguments: str  # of `distrl train`. Cases with the same arguments share their runs
    seeds: int = SEEDS
    episodes: int = 20
    published: str = ""
    solved: float | None = None  # the return at which the task counts as solved
    first_seed: int = 0  # past those that chose the settings
    judge: Judge | None = None

    @property
    def seed_range(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)


def _ppo(env: str, more: str = "", actors: int = 2) -> str:
    return f"ppo-mujoco env={env}-v5 actors={actors} compile=native {more}".strip()


def _off_policy(algorithm: str, steps: int) -> str:
    arguments = f"ddpg-mujoco algorithm={algorithm} steps={steps} learner_threads=1 compile=native"
    return arguments + " ddpg.normalization=none" * (algorithm == "sac")


# Actors take the newest parameters, so the true lag stays near 1 unless the run is in lockstep.
_LAGS = {0: "ppo.max_lag=0", 1: ""} | {lag: f"ppo.max_lag={lag} deterministic=true" for lag in (2, 4)}

_DOOR_KEY = "env=minigrid:MiniGrid-DoorKey-5x5-v0 observation_keys=[direction,image] steps=100000"

STUDIES = {
    "ppo": [
        Case("PPO, HalfCheetah", _ppo("HalfCheetah"), published="CleanRL 1443"),
        Case("PPO, Hopper", _ppo("Hopper"), published="CleanRL 2383"),
        Case("PPO, Walker2d", _ppo("Walker2d"), published="CleanRL 2288"),
    ],
    "off-policy-short": [
        Case("DDPG", _off_policy("ddpg", 200_000)),
        Case("TD3", _off_policy("td3", 200_000)),
        Case("Plain SAC", _off_policy("sac", 200_000)),
    ],
    "off-policy": [
        Case("DDPG", _off_policy("ddpg", 10**6), 1, published="TD3 paper 8577; Tianshou 11719"),
        Case("TD3", _off_policy("td3", 10**6), 1, published="TD3 paper 9637; Tianshou 10201"),
        Case("Plain SAC", _off_policy("sac", 10**6), 1, published="SAC paper 10400; Tianshou 12139"),
        Case("Plain SAC, `ddpg.batch_size=256`", f"{_off_policy('sac', 10**6)} ddpg.batch_size=256", 1),
    ],
    "lag": [Case(f"`ppo.max_lag={lag}`", _ppo("HalfCheetah", more)) for lag, more in _LAGS.items()],
    "actors": [Case(f"`actors={count}`", _ppo("HalfCheetah", actors=count)) for count in (1, 2, 4, 8)],
    "grids": [
        Case("The defaults", _DOOR_KEY, 5, 100, solved=0.9, first_seed=10),
        Case(
            "`network.encoder=none`", f"{_DOOR_KEY} network.encoder=none", 5, 100, solved=0.9, first_seed=10
        ),
    ],
}
