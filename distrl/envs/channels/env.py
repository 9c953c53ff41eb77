"""`Channel-v0`: the observation is the belief z(s), and the action is the logits of u(x|s)."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from distrl.core.specs import Array
from distrl.envs.channels.channel import Channel, first_beliefs, use_channel
from distrl.envs.channels.tables import read_channel

LARGEST_LOGIT = 6.0  # one input can be made 160,000 times as likely as another


def _spaces(channel: Channel) -> tuple[Box, Box]:
    return Box(0, 1, (channel.states,)), Box(-LARGEST_LOGIT, LARGEST_LOGIT, (channel.allowed.size,))


class ChannelEnv(gymnasium.Env[Array, Array]):
    def __init__(
        self, channel: Any = "trapdoor", alphabet: int | None = None, random_start: bool = False
    ) -> None:
        self.channel, self._random_start = read_channel(channel, alphabet), random_start
        self.observation_space, self.action_space = _spaces(self.channel)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._belief = first_beliefs(self.channel, 1, self.np_random if self._random_start else None)
        return self._belief[0].astype(np.float32), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        bits, self._belief = use_channel(self.channel, self._belief, action, self.np_random)
        return self._belief[0].astype(np.float32), float(bits[0]), False, False, {}


class ChannelVectorEnv(VectorEnv[Array, Array, Array]):
    metadata: ClassVar[dict[str, Any]] = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(
        self,
        num_envs: int,
        channel: Any = "trapdoor",
        alphabet: int | None = None,
        random_start: bool = False,
        max_episode_steps: int | None = None,
    ) -> None:
        self.channel, self._random_start = read_channel(channel, alphabet), random_start
        self.num_envs, self._max_steps = num_envs, max_episode_steps
        self.single_observation_space, self.single_action_space = _spaces(self.channel)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random if self._random_start else None
        self._belief, self._steps = first_beliefs(self.channel, self.num_envs, rng), 0
        return self._belief.astype(np.float32), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        if self._steps == self._max_steps:
            self.reset()
            bits = np.zeros(self.num_envs)
        else:
            bits, self._belief = use_channel(self.channel, self._belief, actions, self.np_random)
            self._steps += 1
        truncated = np.full(self.num_envs, self._steps == self._max_steps)
        return self._belief.astype(np.float32), bits, np.zeros(self.num_envs, bool), truncated, {}
