"""An environment with large observations and long episodes, whose every step can be checked."""

import gymnasium as gym
import numpy as np


class Film(gym.Env):
    """A picture is filled with its step's number. An episode's rewards are all the same, and its own."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, side, length):
        self.observation_space, self._length = gym.spaces.Box(0, 255, (side, side, 1), np.uint8), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps, self._reward = 0, self.np_random.random()
        return self._picture(), {}

    def step(self, action):
        self._steps += 1
        return self._picture(), self._reward, self._steps == self._length, False, {}

    def _picture(self):
        return np.full(self.observation_space.shape, self._steps % 256, np.uint8)
