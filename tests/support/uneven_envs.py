"""Environments on which the episodes of training say little about the policy that ships."""

from pathlib import Path

import gymnasium as gym
import numpy as np


class Lottery(gym.Env):
    """A win ends the episode. Half of all episodes have none by the limit, whatever the policy does."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, limit=100):
        self._limit, self._chance = limit, 1 - 0.5 ** (1 / limit)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return 0, {}

    def step(self, action):
        self._steps += 1
        has_won = self.np_random.random() < self._chance
        return 0, float(has_won), has_won, self._steps >= self._limit, {}


class Restless(gym.Env):
    """Two steps, and a reward if their actions differ, which only noise can bring about. Or just `pay`."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, pay=None):
        self._pay = pay

    def reset(self, seed=None, options=None):
        self._first = None
        return 0, {}

    def step(self, action):
        if self._first is None:
            self._first = action
            return 0, 0.0, False, False, {}
        return 0, self._pay or float(action != self._first), True, False, {}


class Steady(Restless):
    """A reward if the two actions are equal, which noise alone can prevent."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, terminated - reward, terminated, truncated, info


class Collapsing(gym.Env):
    """One step, in which action 0 earns 1. After 800 steps a copy punishes it, so training unlearns it."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    _steps = 0

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self._steps += 1
        return 0, float(action == 0) * (1 if self._steps < 800 else -1), True, False, {}


class Aim(gym.Env):
    """One step, in which the return is the action in millionths."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, env_index=0, has_spare=True):
        if env_index < -1 and not has_spare:
            raise OSError("no licence left")

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action[0]) * 1e-6, True, False, {}


class Toll(Aim):
    """Each step costs about 1, and less for a higher action. No time limit is declared."""

    def __init__(self, length=1100):
        self._length = length

    def reset(self, seed=None, options=None):
        self._steps = 0
        return super().reset()

    def step(self, action):
        self._steps += 1
        return np.ones(1, np.float32), float(action[0]) / 100 - 1, False, self._steps == self._length, {}


class Ledger(Aim):
    """Reads its reward from a file, and writes to three others. Only copies that have played write late."""

    def __init__(self, pay, at_start, at_step, at_close):
        self._pay, self._logs, self._steps = float(Path(pay).read_text()), (at_step, at_close), 0
        self._write(at_start)

    def step(self, action):
        self._steps += 1
        if self._steps == 8:
            self._write(self._logs[0])
        return np.ones(1, np.float32), self._pay, True, False, {}

    def close(self):
        if self._steps >= 8:
            self._write(self._logs[1])

    def _write(self, path):
        with Path(path).open("a") as file:
            file.write("more")


class Grid(gym.Env):
    """Pays 1 in the far corner of 12 by 12. Exploring always wins long before the noise-free policy."""

    observation_space, action_space = gym.spaces.Box(0, 11, (2,)), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.place, self.steps = (0, 0), 0
        return np.float32(self.place), {}

    def step(self, action):
        move = ((1, 0), (-1, 0), (0, 1), (0, -1))[action]
        self.place = tuple(min(max(at + by, 0), 11) for at, by in zip(self.place, move, strict=True))
        self.steps, has_won = self.steps + 1, self.place == (11, 11)
        return np.float32(self.place), float(has_won), has_won, self.steps == 200, {}
