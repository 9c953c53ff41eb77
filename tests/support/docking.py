"""The README's environment, in any units, and with values that go wrong."""

import gymnasium as gym
import numpy as np


class Docking(gym.Env):
    """A good policy earns about -3.5, and doing nothing -25.

    The copy with the index 0 gives a `wild` observation or reward once, at its step `wild_at`.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(
        self, rewards=1.0, observations=1.0, wild=None, wild_at=0, wild_value=9999, flat=None, env_index=0
    ):
        self.rewards, self.observations, self.flat, self.wild_value = rewards, observations, flat, wild_value
        self.wild, self.until_wild = wild if env_index == 0 else None, wild_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = np.float32([self.np_random.uniform(-1, 1), 0]), 0
        return self.state * np.float32(self.observations), {}

    def step(self, action):
        self.state = self.state + np.float32([self.state[1], action[0]]) * 0.2
        self.steps, self.until_wild = self.steps + 1, self.until_wild - 1
        values = {"observation": self.state, "reward": -abs(float(self.state[0]))}
        if self.wild and not self.until_wild:
            values[self.wild] = values[self.wild] * 0 + self.wild_value
        reward = values["reward"] * self.rewards if self.flat is None else self.flat
        return values["observation"] * np.float32(self.observations), reward, False, self.steps == 50, {}
