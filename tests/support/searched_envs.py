"""Environments that try what search can restore."""

import collections
import copy
import os
import random
import threading
from typing import ClassVar

import gymnasium as gym
import numpy as np

MODULE_RNG = np.random.default_rng(0)


class Coins(gym.Env):
    """Pays for calling a coin, so only a look at the future does better than half. `source` tosses it."""

    observation_space = gym.spaces.Box(0, 100, (2,))

    def __init__(self, source="np_random"):
        self.source, self.action_space = source, gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.parts = 0, {"deep": [random.Random(seed), np.random.RandomState(seed)]}
        self.action_space.seed(seed)
        self.queue = collections.deque([random.Random(seed)])
        return np.zeros(2, np.float32), {}

    def step(self, action):
        toss = {
            "np_random": self.np_random.random,
            "python": random.random,
            "numpy": np.random.rand,
            "module": MODULE_RNG.random,
            "nested": self.parts["deep"][self.time % 2].random,
            "queue": self.queue[0].random,
            "space": self.action_space.sample,
        }[self.source]() > 0.5
        self.time += 1
        return np.array([self.time, toss], np.float32), float(action == toss), False, False, {}


class SavedCoins(Coins):
    """Its state holds its generators' own, and a lock keeps it from being copied."""

    def __init__(self, source="np_random"):
        super().__init__(source)
        self.lock = threading.Lock()

    def get_state(self):
        return self.time, self.parts, self.np_random.bit_generator.state, np.random.get_state()

    def set_state(self, state):
        self.time, self.parts, self.np_random.bit_generator.state, numpy_state = state
        np.random.set_state(numpy_state)


class WholeCoins(gym.Wrapper):
    """Its state is a copy of all that it wraps."""

    def get_state(self):
        return copy.deepcopy(self.env)

    def set_state(self, state):
        self.env = copy.deepcopy(state)


def coins(kind="copied", source="np_random"):
    env = SavedCoins(source) if kind == "saved" else Coins(source)
    return gym.wrappers.TimeLimit(WholeCoins(env) if kind == "whole" else env, 40)


class Corridor(gym.Env):
    """Stopping pays `scale` at once; walking to the end pays three times that, one step later."""

    action_space, observation_space = gym.spaces.Discrete(2, start=5), gym.spaces.Box(0, 100, (1,))

    def __init__(self, scale=1.0):
        self.scale = scale

    def reset(self, seed=None, options=None):
        self.place = np.zeros(1, np.float32)
        return self.place, {}

    def step(self, action):
        self.place += action == 6
        arrived = self.place[0] > 1
        return self.place, self.scale * (3 if arrived else action == 5), arrived or action == 5, False, {}


class SavedCorridor(Corridor):
    """It hands out the very array that it steps."""

    def get_state(self):
        return self.place

    def set_state(self, state):
        self.place = state
        return self.place


class Locked(Corridor):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Rebuilt(Coins, gym.utils.EzPickle):
    """As Gymnasium's Box2D and MuJoCo environments are, by a copy."""

    def __init__(self):
        Coins.__init__(self)
        gym.utils.EzPickle.__init__(self)
        self.reset(seed=0)


class Outside(Coins):
    """Its clock lies outside of it, as a simulator's in another process would."""

    clock: ClassVar[list] = [0]

    def reset(self, seed=None, options=None):
        self.clock[0] = 0
        return super().reset(seed)

    def step(self, action):
        self.time = self.clock[0]
        self.clock[0] += 1
        return super().step(action)


class Forgetful(SavedCoins):
    def set_state(self, state):
        super().set_state((self.time, *state[1:]))


class Safe(gym.Env):
    """Two dials, each with a mask. The best legal setting is (1, 2)."""

    action_space, observation_space = gym.spaces.MultiDiscrete([3, 4]), gym.spaces.Discrete(1)
    LEGAL = np.array([1, 1, 0, 0, 1, 1, 0], bool)

    def reset(self, seed=None, options=None):
        return 0, {"action_mask": self.LEGAL}

    def step(self, action):
        assert self.LEGAL[action[0]] and self.LEGAL[3 + action[1]]
        return 0, float(action.sum()), True, False, {}


class Limited(gym.Wrapper):
    """Saves a corridor from outside its time limit, and forgets that limit's count."""

    def __init__(self, limit=3):
        super().__init__(gym.wrappers.TimeLimit(Corridor(), limit))

    def get_state(self):
        return self.unwrapped.place

    def set_state(self, state):
        self.unwrapped.place = state


class Ageing(Forgetful):
    """Each episode starts later than the last, so only a new instance repeats one."""

    episodes = 0

    def reset(self, seed=None, options=None):
        start = super().reset(seed)
        self.time, self.episodes = self.episodes, self.episodes + 1
        return start


class Closed(Coins):
    """A copy shares the generator in its closure."""

    def reset(self, seed=None, options=None):
        generator = random.Random(seed)
        self.draw = lambda: generator.random()
        return super().reset(seed)


class LockedCorridor(SavedCorridor):
    def __init__(self, scale=1.0):
        self.scale, self.lock = scale, threading.Lock()


class Unseeded(Coins):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation + os.urandom(1)[0] / 256, *rest


class Secret(gym.Env):
    """Pays for naming a coin that `source` tosses. `shows` is what the observation has beside the time."""

    action_space, observation_space = gym.spaces.Discrete(2), gym.spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, source="np_random", shows="nothing", tossed=0, length=1):
        self.source, self.shows, self.tossed, self.length = source, shows, tossed, length
        self.coin, self.episodes = (random.random() > 0.5 if source == "constructor" else 0), 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.episodes = 0, self.episodes + 1
        if self.source == "own":
            self.own = np.random.default_rng(seed)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        is_over = self.time == self.length
        reward = float(is_over and action == self.coin)
        return self.observe(), reward, is_over, False, {}

    def draw(self):
        if self.source == "torch":
            import torch

            return float(torch.rand(()))
        return {"python": random, "numpy": np.random, "own": getattr(self, "own", None)}.get(
            self.source, self.np_random
        ).random()

    def observe(self):
        first = self.draw() if self.shows == "noise" else 0
        if self.time == self.tossed and self.source != "constructor":
            self.coin = self.episodes % 2 if self.source == "count" else int(self.draw() > 0.5)
        second = 0
        if self.shows in ("noise", "coin"):
            first, second = first + self.coin * (self.shows == "coin"), self.draw()
        elif self.shows in ("hint", "clear hint"):
            first = self.coin + self.np_random.normal(0, 1 if self.shows == "hint" else 0.01)
        elif self.shows == "sign" and not self.time:
            first = self.np_random.normal()
            self.coin = int(first > 0)
        return np.float32([self.time, first, second])


class Door(gym.Env):
    """A secret coin counts only after 24 steps of the action 1 in a row, which chance does not take."""

    action_space, observation_space = gym.spaces.Discrete(2), gym.spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.coin = 0, self.np_random.integers(2)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place += 1
        at_door = self.place > 24
        reward = float(action == self.coin) if at_door else 0.01 * action
        return np.float32([self.place / 25]), reward, at_door or action == 0, False, {}


class Sampled(Coins):
    """Fully observed. It draws from a space of its class, which nothing seeds."""

    observation_space = gym.spaces.Box(0, 100, (2,))

    def step(self, action):
        return self.observation_space.sample(), super().step(action)[1], self.time == 5, False, {}
