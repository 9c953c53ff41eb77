"""Environments whose values are known, and an algorithm of a user's that gives values."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from distrl.connectors import Connector
from examples import a2c

SEEN = []  # by every `Watched` in this process: the arguments for a policy before each action


class Stairs(gym.Env):
    """Pays 100 on each of three steps. With a `slope`, an action a from 2 to 6 earns slope * (a - 4) more."""

    observation_space = spaces.Discrete(3)

    def __init__(self, slope=0):
        self.slope, self.action_space = slope, spaces.Box(2, 6, (1,)) if slope else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        reward = 100 + self.slope * (float(np.sum(action)) - 4)
        return self.time % 3, reward, self.time == 3, False, {"bonus": -7.0}


class Watched(gym.Env):
    """Episodes of four random observations, with a key for the critic and optionally a mask and an image."""

    def __init__(self, actions="discrete", camera=False, masked=False):
        parts = {"place": spaces.Box(-9, 9, (2,)), "secret": spaces.Box(0, 50, (1,))}
        parts |= {"camera": spaces.Box(0, 255, (16, 16, 1), np.uint8)} if camera else {}
        self.observation_space, self.masked = spaces.Dict(parts), masked
        self.action_space = {
            "discrete": spaces.Discrete(3, start=5),
            "branches": spaces.MultiDiscrete([2, 3]),
            "box": spaces.Box(2, 6, (1,)),
        }[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(None)

    def step(self, action):
        self.time += 1
        reward = float(self.np_random.normal(30, 10))
        observation, info = self.observe(reward)
        return observation, reward, self.time == 4, False, info

    def observe(self, reward):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        observation = self.observation_space.sample()
        info = {"action_mask": np.arange(3) != self.np_random.integers(3)} if self.masked else {}
        if self.time < 4:
            SEEN.append((observation, info, reward))
        return observation, info


class Smoothed(Connector):
    def initial_carry(self):
        return {"place": np.zeros(2)}

    def observation(self, obs, carry):
        carry["place"] = (carry["place"] + obs["obs/place"]) / 2
        return obs | {"obs/place": carry["place"]}


class ValuedActing(a2c.A2CActing):
    def value(self, inputs, action):
        logits = self.policy(inputs)
        return logits.amax(1) if action is None else logits[torch.arange(len(logits)), action]


class Valued(a2c.A2C):
    """Takes its logits for Q values."""

    def acting(self, rng, place):
        return ValuedActing(self.task, rng)
