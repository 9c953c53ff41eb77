"""Environments for the tests of workers, and of how an actor uses its host."""

import os
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toy_envs import Showing


class Numbered(gym.Env):
    """Observes its index, and whether its process has a heavy import. The index 3 has the `fault`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, env_index, fault=None):
        self.index, self.fault = env_index, fault if env_index == 3 else None

    def reset(self, *, seed=None, options=None):
        return np.array([self.index, bool({"torch", "pydantic", "zmq"} & set(sys.modules))]), {}

    def step(self, action):
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "nan":
            return np.full(2, np.nan, np.float32), 0.0, False, False, {}
        return self.reset()[0], 0.0, False, False, {}

    def close(self):
        if self.fault == "close":
            raise OSError("cannot hang up")


class Counting(Numbered):
    """Slow, and numbered by a variable of its class. Closing one copy closes them all."""

    made, is_closed = 0, False

    def __init__(self, seconds):
        self.index, self.seconds = Counting.made, seconds
        Counting.made += 1

    def step(self, action):
        assert not Counting.is_closed
        time.sleep(self.seconds)
        return self.reset()[0], 0.0, False, False, {}

    def close(self):
        Counting.is_closed = True


class Stuck(Numbered):
    """Never ends a step, and leaves a file when it is closed."""

    def step(self, action):
        time.sleep(600)

    def close(self):
        Path(f"closed{self.index}").touch()


class Nested(gym.Env):
    """Nested actions with a nested mask. It keeps its last action, and pays for the one before."""

    observation_space = spaces.Tuple([spaces.Box(-9, 9, (2,)), spaces.Discrete(3, start=-1)])
    action_space = spaces.Dict(
        push=spaces.Box(-2, 2, (2, 1)),
        pick=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.last = np.zeros((2, 1))
        return self.observe()

    def observe(self):
        self.legal = self.np_random.permutation(3) < 2
        observation = self.np_random.normal(size=2), self.np_random.integers(-1, 2)
        return observation, {"action_mask": {"pick": (self.legal, None)}}

    def step(self, action):
        assert self.action_space.contains(action) and self.legal[action["pick"][0] - 1]
        reward, self.last = self.last.sum() + action["pick"][1].sum(), action["push"]
        observation, info = self.observe()
        return observation, reward, self.np_random.random() < 0.1, self.np_random.random() < 0.1, info


def Relay():
    """A PettingZoo environment whose agents leave one by one."""
    from pettingzoo import ParallelEnv

    class Runners(ParallelEnv):
        possible_agents = ("a", "b")

        def observation_space(self, agent):
            return spaces.Box(-9, 9, (2,))

        def action_space(self, agent):
            return spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.rng = self.rng if seed is None else np.random.default_rng(seed)
            self.agents = list(self.possible_agents)
            return {agent: np.ones(2) for agent in self.agents}, {}

        def step(self, actions):
            ended = {agent: self.rng.random() < 0.2 for agent in actions}
            self.agents = [agent for agent in actions if not ended[agent]]
            seen = {agent: self.rng.normal(size=2) for agent in actions}
            return seen, dict(actions), ended, {}, {agent: {"laps": 1} for agent in actions}

    return Runners()


def _picture():
    return Showing(camera=(20, 20, 1))


gym.register(
    "Pictures-v0",
    _picture,
    vector_entry_point=lambda num_envs: gym.vector.SyncVectorEnv([_picture] * num_envs),
)
