"""Environments and wrappers whose steps are known exactly."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

LENGTH = 3


class Labelled(gym.Env):
    """Pays 1 in each of three steps. Only action 1 is legal, and two of its keys hold text."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        action_mask=gym.spaces.MultiBinary(2),
        arm=gym.spaces.Dict(angle=gym.spaces.Box(0, 9, (1,)), name=gym.spaces.Text(9)),
        mission=gym.spaces.Text(9),
        secret=gym.spaces.Box(0, 9, (2,)),
        time=gym.spaces.Box(0, 9, (1,)),
    )

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        assert action == 1
        self.time += 1
        return self._observe(), 1.0, self.time == LENGTH, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def _observe(self):
        time, arm = np.float32([self.time]), {"angle": np.float32([7]), "name": "left"}
        rest = {"mission": "go", "secret": np.float32([1, 2]), "time": time}
        return {"action_mask": np.int8([0, 1]), "arm": arm, **rest}


def labelled_batch(num_envs):
    return gym.vector.SyncVectorEnv([Labelled] * num_envs)


class Times(gym.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return reward * self.factor


def plus_one(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 1)


def forgetful(env):
    Times(env)


class Pair(ParallelEnv):
    possible_agents: ClassVar = ["a", "b"]
    metadata: ClassVar = {}

    def observation_space(self, agent):
        return gym.spaces.Dict(mission=gym.spaces.Text(9), time=gym.spaces.Box(0, 9, (1,)))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._each({"mission": "go", "time": np.float32([0])}), self._each({})

    def step(self, actions):
        self.agents = []
        return tuple(map(self._each, ({"mission": "go", "time": np.float32([1])}, 1.0, True, False, {})))

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)


class TenEach(BaseParallelWrapper):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, 10.0), *rest
