"""An environment whose rewards are mostly luck, which only the key `privileged` tells."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Lucky(gym.Env):
    """One step: the action should match the cue, which earns 1. The luck that is added is far larger."""

    def __init__(self, tells=True, continuous=False, steps=1, camera=False):
        self._tells, self._continuous, self._steps, self._camera = tells, continuous, steps, camera
        parts = {"cue": spaces.Discrete(4), "privileged": spaces.Dict(luck=spaces.Box(-np.inf, np.inf, (1,)))}
        self.observation_space = spaces.Dict(
            parts | ({"camera": spaces.Box(0, 255, (20, 20, 1), np.uint8)} if camera else {})
        )
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = self._steps
        return self._draw(), {}

    def step(self, action):
        self._left -= 1
        reward = skill(self._cue, action) + self._luck
        return self._draw(), reward, not self._left, False, {}

    def _draw(self):
        self._cue, self._luck = int(self.np_random.integers(4)), self.np_random.uniform(-50, 50)
        seen = {"cue": self._cue, "privileged": {"luck": np.float32([self._luck * self._tells])}}
        return seen | ({"camera": np.full((20, 20, 1), 60 * self._cue, np.uint8)} if self._camera else {})


def skill(cue, action):
    return float(action == cue) if np.ndim(action) == 0 else 1 - abs(float(action[0]) - (cue / 2 - 0.75))
