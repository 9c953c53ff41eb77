"""An environment whose episodes show which calls it has had."""

import gymnasium as gym
import numpy as np

UNSTEPPABLE, UNRESETTABLE = 50, 60


class Stairs(gym.Env):
    """An episode pays the level at which it began, and is a success only at level 0."""

    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(2)
    level = 0

    def climb(self, by=1):
        self.level += by
        if by < 0:
            raise ValueError("only upwards")

    def reset(self, *, seed=None, options=None):
        assert self.level < UNRESETTABLE, "too high to start"
        self.age, self.began = 0, self.level
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.began < UNSTEPPABLE, "too high to step"
        self.age += 1
        is_over = self.age == 3
        info = {"is_success": is_over and not self.began}
        return np.full(1, self.age, np.float32), float(self.began * is_over), is_over, False, info
