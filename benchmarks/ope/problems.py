"""Logs of tasks whose values are known: by dynamic programming, or from many rollouts of Gymnasium's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from distrl.datasets.episodes import Episodes
from tests.support.logged import GAMMA, Lake, cut_at_random, episodes_of


class Case(NamedTuple):
    name: str
    logs: Callable[[np.random.Generator], Episodes]
    policy: Callable[[Any], Any]  # takes a batch
    values: Callable[[], tuple[float, float]]  # the behaviour policy's and the target's


def lake(behavior: float, target: float, count: int, cut: float = 0.0) -> Case:
    """The numbers are each policy's chance of a random action, and a step's of being the last one logged."""
    world = Lake()
    logger, policy = world.soft_best(behavior), world.soft_best(target)

    def logs(rng: np.random.Generator) -> Episodes:
        return cut_at_random(world.log(logger, count, rng), cut, rng)

    notes = f", {cut:.0%} of steps cut" * bool(cut)
    name = f"FrozenLake, ε {behavior:g} to {target:g}, {count:,} episodes{notes}"
    return Case(name, logs, policy.__getitem__, lambda: (world.value(logger), world.value(policy)))


def rare_clicks(count: int) -> Case:
    """One decision among 10 that are logged evenly. The target's earns 1 with a chance of 3%, others 1%."""

    def logs(rng: np.random.Generator) -> Episodes:
        state, action = rng.integers(3, size=count), rng.integers(10, size=count)
        reward = rng.random(count) < np.where(action == state, 0.03, 0.01)
        return episodes_of(np.ones(count, int), state, action, reward, np.full(count, 0.1))

    return Case(f"Rare clicks, {count:,} decisions", logs, np.eye(10).__getitem__, lambda: (0.012, 0.03))


@dataclass(frozen=True)
class Balancing:
    """Pushes the cart under the pole, more surely with a higher gain."""

    gain: float
    env = "CartPole-v1"

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        right = 1 / (1 + np.exp(-self.gain * np.tanh(4 * obs[:, 2] + obs[:, 3])))
        return np.column_stack([1 - right, right])

    def draw(self, obs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        chances = self(obs)
        action = (rng.random(len(obs)) < chances[:, 1]).astype(int)
        return action, chances[np.arange(len(obs)), action]


@dataclass(frozen=True)
class Normal:
    """With a deviation of 1."""

    mean: np.ndarray
    rng: np.random.Generator

    def sample(self) -> np.ndarray:
        return self.rng.normal(self.mean)

    def log_prob(self, action: np.ndarray) -> np.ndarray:
        return -((action - self.mean) ** 2 + np.log(2 * np.pi)) / 2


@dataclass(frozen=True)
class Pumping:
    """Pushes the pendulum the way it swings, harder with a higher gain."""

    gain: float
    env = "Pendulum-v1"

    def __call__(self, obs: np.ndarray, rng: np.random.Generator | None = None) -> Normal:
        return Normal(
            self.gain * np.tanh(obs[:, 2:]), rng or np.random.default_rng(int(abs(obs[0, 2]) * 1e6))
        )

    def draw(self, obs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        action = (normal := self(obs, rng)).sample()
        return action, np.exp(normal.log_prob(action))[:, 0]


def played(policy: Balancing | Pumping, count: int, limit: int, rng: np.random.Generator) -> Episodes:
    envs, steps, running = gym.make_vec(policy.env, count, max_episode_steps=limit), [], np.ones(count, bool)
    obs, _ = envs.reset(seed=int(rng.integers(1 << 31)))
    is_cut = running.copy()
    while running.any():
        action, chance = policy.draw(obs, rng)
        after, reward, terminated, truncated, _ = envs.step(action)
        steps.append((running, obs, action, reward, chance))
        is_cut &= ~(running & terminated)
        obs, running = after, running & ~terminated & ~truncated
    is_logged, *columns = (np.stack(one, 1) for one in zip(*steps, strict=True))
    return episodes_of(is_logged.sum(1), *(one[is_logged] for one in columns), is_cut)


@cache
def rolled_out(policy: Balancing | Pumping, limit: int, count: int) -> float:
    rng, batch = np.random.default_rng(1 << 40), 2000
    batches = (played(policy, batch, limit, rng) for _ in range(count // batch))
    return float(np.mean([GAMMA**logs.time @ logs.reward / batch for logs in batches]))


def control(logger: Balancing | Pumping, policy: Balancing | Pumping, count: int, limit: int) -> Case:
    rollouts = 100_000 if isinstance(policy, Balancing) else 20_000
    return Case(
        f"{policy.env}, gain {logger.gain:g} to {policy.gain:g}, {count:,} episodes of up to {limit}",
        lambda rng: played(logger, count, limit, rng),
        policy,
        lambda: (rolled_out(logger, limit, rollouts), rolled_out(policy, limit, rollouts)),
    )
