"""Environments that use the freedoms of Gymnasium's and PettingZoo's interfaces."""

import json
import numbers
import os
import random
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from pettingzoo import ParallelEnv

LAST = {"nan": {"x": [np.nan], "t": 2}, "outside": {"x": [9.0], "t": 3}, "none": None}


class Three(gym.Env):
    """Three steps that pay 1. `no` is its false flag, and `last` names the observation of its end."""

    observation_space = spaces.Dict(x=spaces.Box(0, 9, (1,)), t=spaces.Discrete(3))
    action_space = spaces.Discrete(2)

    def __init__(self, no=False, last=None, cut=False, plain=False, mask_at=None):
        self.no, self.last, self.cut, self.plain, self.mask_at = no, last, cut, plain, mask_at

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"x": np.float32([5]), "t": 0}, {}

    def step(self, action):
        self.t += 1
        x, end = 5.0 + self.t, True if self.t == 3 else self.no
        seen = {"x": x if self.plain else np.float32([x]), "t": min(self.t, 2)}
        seen = LAST[self.last] if self.last and self.t == 3 else seen
        info = {"action_mask": np.int8([1, 0])} if self.t == self.mask_at else {}
        return seen, 1.0, *((self.no, end) if self.cut else (end, self.no)), info


class Pair(ParallelEnv):
    """Two of `Three`."""

    possible_agents = ("a", "b")

    def __init__(self, **arguments):
        self.members = {agent: Three(**arguments) for agent in self.possible_agents}

    def observation_space(self, agent):
        return Three.observation_space

    def action_space(self, agent):
        return Three.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {agent: one.reset()[0] for agent, one in self.members.items()}, {}

    def step(self, actions):
        steps = {agent: self.members[agent].step(actions[agent]) for agent in self.agents}
        return tuple({agent: step[part] for agent, step in steps.items()} for part in range(5))


class Lingering(Pair):
    """`a` is paid 1 for 2 steps and `b` for 6, and both stay in `agents`. `a` may return after a step."""

    def __init__(self, returns_at=99):
        super().__init__()
        self.returns_at = returns_at

    def reset(self, seed=None, options=None):
        self.t = 0
        return super().reset()

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        ended = {"a": 2 <= self.t < self.returns_at or self.t == 6, "b": self.t == 6}
        paid = {"a": float(self.t <= 2 or self.t > self.returns_at), "b": 1.0}
        return {agent: {"x": [0], "t": 0} for agent in self.agents}, paid, ended, {}, {}


class _Flagged(VectorWrapper):
    """Gymnasium's own vector form makes every flag a bool."""

    def __init__(self, envs, no):
        super().__init__(envs)
        self.no = no

    def step(self, actions):
        seen, paid, *flags, info = super().step(actions)
        return seen, paid, *([True if one else self.no for one in each] for each in flags), info


def _threes(num_envs, mode, no=False, **arguments):
    def make():  # Gymnasium stacks only what has the space's shape
        return gym.wrappers.TransformObservation(
            Three(**arguments), lambda seen: seen | {"x": np.ravel(seen["x"])}, Three.observation_space
        )

    return _Flagged(SyncVectorEnv([make] * num_envs, autoreset_mode=mode), no)


for _mode in AutoresetMode:
    gym.register(f"Three{_mode.value}-v0", Three, vector_entry_point=partial(_threes, mode=_mode))


class Events(Three):
    """Its step 100,000 brings rare keys. `always` comes at each step, from text that it does not keep."""

    sides = ("left", "right")

    def __init__(self):
        super().__init__()
        self.steps = 0

    def step(self, action):
        self.steps += 1
        info = json.loads('{"always": {"there": 0}}')
        if self.steps == 100_000:
            info |= {"illegal": 1, f"hit_{self.sides[action]}": 1, f"goal{action}": 1, **_summed_up()}
        return *super().step(action)[:4], info


def _summed_up():
    return {"totals": {"laps": 1}}


class Told(Three):
    """Each process that makes one notes the arguments that it got."""

    def __init__(self, **arguments):
        super().__init__()
        Path(f"told-{os.getpid()}.txt").write_text(repr(arguments))


class Drawing(gym.Env):
    """Observes a draw from each kind of generator, and never uses the seed of `reset`."""

    observation_space = spaces.Box(0, 1, (10,))
    action_space = spaces.Discrete(2)

    def __init__(self, torch=False):
        self.torch = __import__("torch") if torch else None
        self.own = np.random.default_rng(), np.random.RandomState(), random.Random()
        self.space, self.fixed = spaces.Box(0, 1), np.random.default_rng(42).random()
        self.first = self.torch.rand(()).item() if torch else random.random()

    def reset(self, *, seed=None, options=None):
        random.seed(None)
        return self.step(0)[0], {}

    def step(self, action):
        draws = [one.random() for one in (*self.own, random, np.random, self.np_random)]
        seen = np.float32([*draws, *self.space.sample(), self.first, self.fixed, hash("text") % 997 / 997])
        return seen, float(seen.sum()), random.random() < 0.2, False, {}


class Clock(gym.Env):
    """Observes `base` plus 0 or `spread`, and `jump` more in the second half of each episode."""

    observation_space = spaces.Dict(time=spaces.Box(-np.inf, np.inf, (2,), np.float64))
    action_space = spaces.Discrete(2)

    def __init__(self, base=1_700_000_000, spread=30, jump=0, drift=0, length=1):
        self.base, self.spread, self.jump, self.drift, self.length = base, spread, jump, drift, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.seen(), {}

    def step(self, action):
        self.t, self.base = self.t + 1, self.base + self.drift
        ended = self.t == self.length
        return {"time": np.zeros(2)} if ended else self.seen(), 0.0, ended, False, {}

    def seen(self):
        offset = self.spread * int(self.np_random.integers(2)) + self.jump * (self.t > self.length / 2)
        return {"time": np.array([self.t, self.base + offset])}


class Clocks(Pair):
    def __init__(self):
        self.members = {agent: Clock() for agent in self.possible_agents}

    def observation_space(self, agent):
        return Clock.observation_space


def _clocks(num_envs, mode):
    return SyncVectorEnv([Clock] * num_envs, autoreset_mode=mode)


for _mode in AutoresetMode:
    gym.register(f"Clock{_mode.value}-v0", Clock, vector_entry_point=partial(_clocks, mode=_mode))


class Texts(Three):
    def __init__(self, country="se", zip: "str | None" = None, scale=1.0, size: int | str = "auto", count=1):
        super().__init__()


class MoreTexts(Texts):
    def __init__(
        self, version="1", noise="gaussian", width: str | numbers.Real = "", history=np.inf, **others
    ):
        super().__init__(**others)


class Dials(Three):
    action_space = spaces.Box(np.array([-1, 2]), np.array([1, 5]), dtype=np.int16)

    def step(self, action):
        assert action in self.action_space
        return super().step(action)
