"""Environments for evaluations. Workers import this module, so it does without torch."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Chaotic(gym.Env):
    """The logistic map, so that the last digit of an action soon changes the whole episode."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float64), spaces.Box(-1, 1, (1,))
    made = 0

    def __init__(self, noise="seeded", fails=False):
        self.noise, self.fails, self.listed = noise, fails, iter(np.linspace(0.1, 0.9, 99))
        Chaotic.made += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = next(self.listed) if self.noise == "listed" else self.np_random.random()
        self.left, self.seed = 30 + seed % 7, seed
        return np.array([self.place]), {}

    def step(self, action):
        if self.fails and self.seed == 3:
            raise ValueError("seed 3 is unlucky")
        is_global = self.noise == "global" or (self.noise == "rare" and self.seed in (3, 4))
        self.place = (
            4 * self.place * (1 - self.place) + action[0] + (np.random.random() if is_global else 0)
        ) % 1
        self.left -= 1
        return np.array([self.place]), self.place, not self.left, False, {"place": self.place}


class Errand(gym.Env):
    """Lasts 2 + seed % 2 steps, pays `pay` for each, and is a success on its last step if it was short."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Box(-9, 9, (1,))
    is_closed = False

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, 9 if seed is None else 2 + seed % 2
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.time += 1
        info = {"is_success": self.time == self.length == 2, "time": self.time, "action": float(action[0])}
        return np.full(1, self.time, "f"), self.pay, self.time == self.length, False, info

    def close(self):
        self.is_closed = True


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward
