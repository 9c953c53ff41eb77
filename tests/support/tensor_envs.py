"""A simulator in torch with every kind of observation, action and info. It runs on a device without data."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

ACTIONS = {
    "discrete": spaces.Discrete(3, start=1),
    "box": spaces.Box(-2, 3, (3,)),
    "nested": spaces.Dict(
        force=spaces.Box(-1, 1, (1,), np.float64), gears=spaces.MultiDiscrete([2, 2], np.int8)
    ),
}


class Wandering(gym.vector.VectorEnv):
    """It draws no random numbers, so the same actions give the same steps. It returns its own buffers."""

    def __init__(
        self, num_envs, device, does="discrete", mode="SameStep", final=True, camera=False, fault=None
    ):
        self.num_envs, self.max_episode_length = num_envs, 7
        self.metadata = {"autoreset_mode": AutoresetMode(mode), "capturable": True}
        self._mode, self._has_final, self._has_camera, self._fault = mode, final, camera, fault
        parts = {
            "place": spaces.Box(-9, 9, (3,)),
            "age": spaces.Discrete(9),
            "critic": spaces.Box(-9, 9, (2,)),
        }
        self.single_observation_space = spaces.Dict(
            parts | ({"camera": spaces.Box(0, 255, (3, 24, 24), np.uint8)} if camera else {})
        )
        self.single_action_space = ACTIONS[does]
        self._choices = {"discrete": 3, "box": 0, "nested": 4}[does]
        self._index = torch.arange(num_envs, device=device)
        self.episode_length_buf, self._clock = torch.zeros_like(self._index), torch.zeros_like(self._index)
        self._place = torch.zeros(num_envs, 3, device=device)
        self._was_done = torch.zeros(num_envs, dtype=torch.bool, device=device)

    def reset(self, *, seed=None, options=None):
        if not options:
            self._clock.zero_()
            self._was_done.zero_()
        self._restart(options["reset_mask"] if options else ~self._was_done)
        return self._observe(), self._mask()

    def step(self, actions):
        assert not isinstance(actions, dict) or [one.dtype for one in actions.values()] == [
            torch.float64,
            torch.int8,
        ]
        parts = actions.values() if isinstance(actions, dict) else [actions]
        push = sum(one.reshape(self.num_envs, -1).float().sum(1) for one in parts)
        if self._fault == "rebinds":
            self._clock = self._clock + 0
        if self._fault == "reads":
            self._clock.copy_(torch.tensor(self._clock.tolist()))
        self._clock += 1
        self.episode_length_buf += 1
        self._place.copy_((0.7 * self._place.roll(1, 1) + push[:, None] + self._wave(3)).sin() * 4 + 1)
        reward, terminated = 20 * self._wave(1)[:, 0] + push, (self._clock * 3 + self._index) % 11 == 0
        truncated = self.episode_length_buf >= self.max_episode_length
        is_late = (self._clock == 12) & (self._index == 2)
        if self._fault in ("NaN", "NaN at the end"):
            self._place[:, 1].masked_fill_(terminated if "end" in self._fault else is_late, torch.nan)
        if self._fault == "reward":
            reward = reward.masked_fill(is_late, torch.inf)
        info = {"bonus": push.abs(), "log": {"/Episode/push": push, "Clock": self._clock[0], "Level": 2.0}}
        info["in_numpy"] = np.full(self.num_envs, 3.0)
        if self._mode == "NextStep":
            terminated, truncated = terminated & ~self._was_done, truncated & ~self._was_done
            self._restart(self._was_done)
            self._was_done.copy_(terminated | truncated)
        elif self._mode == "SameStep":
            if self._has_final:
                info["final_obs"] = {name: one.clone() for name, one in self._observe().items()}
            self._restart(terminated | truncated)
        return self._observe(), reward, terminated, truncated, info | self._mask()

    def _wave(self, size):
        return (1.3 * self._clock + 0.37 * self._index)[:, None].mul(self._index[:size] + 1).cos()

    def _restart(self, which):
        self.episode_length_buf.masked_fill_(which, 0)
        self._place.copy_(torch.where(which[:, None], self._wave(3), self._place))

    def _observe(self):
        seen = {"place": self._place, "age": self.episode_length_buf, "critic": 5 * self._wave(2)}
        if self._has_camera:
            pixels = (self._clock * 31 + self._index)[:, None] + torch.arange(1728, device=self._index.device)
            seen["camera"] = (pixels % 256).to(torch.uint8).view(-1, 3, 24, 24)
        return seen

    def _mask(self):
        if not self._choices:
            return {}
        mask = self._index[: self._choices] != (self._clock + self._index)[:, None] % self._choices
        return {"action_mask": mask & (self._clock != 12)[:, None] if self._fault == "mask" else mask}
