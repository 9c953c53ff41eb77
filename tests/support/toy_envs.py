"""Small environments whose right answers are known."""

import contextlib
import os
import random
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

TAXI = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"  # in the oldest Gymnasium


class Counter(gym.Env):
    """Observes [step, length, is cut by a time limit], in one reused array. Step t pays t."""

    observation_space = spaces.Box(0, 100, (3,), np.float32)
    action_space = spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = getattr(self, "state", np.zeros(3, np.float32))
        self.state[:] = 0, self.np_random.integers(1, 7), self.np_random.integers(2)
        return self.state, {"only_at_reset": 1.0}

    def step(self, action):
        assert action in (5, 6)
        self.state[0] += 1
        step, length, cut = self.state.tolist()
        assert step <= length, "stepped after the end"
        over = step == length
        return self.state, step, over and not cut, over and bool(cut), {"step": step, "note": "text"}


def _counters(num_envs, mode):
    def make():  # Gymnasium keeps the last observation without copying it
        return gym.wrappers.TransformObservation(Counter(), np.copy, Counter.observation_space)

    return SyncVectorEnv([make] * num_envs, autoreset_mode=mode)


for _mode in AutoresetMode:
    gym.register(f"Counter{_mode.value}-v0", Counter, vector_entry_point=partial(_counters, mode=_mode))


class Target(gym.Env):
    """One step. The observation is far from unit scale, and the best action is 10 + 2 * its sign."""

    observation_space = spaces.Dict(signal=spaces.Box(0, 2000, (1,)), noise=spaces.Discrete(3))
    action_space = spaces.Box(6, 14, (1, 1), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return self.observe(), {}

    def observe(self):
        return {"signal": np.array([1000 + self.sign], np.float32), "noise": self.np_random.integers(3)}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observe(), -float(abs(action[0, 0] - 10 - 2 * self.sign)), True, False, {}


class Faulty(gym.Env):
    """Never ends, and pays 1 a step until the step `at` brings its `fault`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, fault=None, at=300, chatty=False):
        self.fault, self.at, self.steps = fault, at, 0
        if chatty:
            print("from Python")
            os.write(1, b"from C\n")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        obs, reward = self.np_random.normal(size=2), 1.0
        match self.fault if self.steps >= self.at else None:
            case "raise":
                raise ZeroDivisionError(f"the gearbox jammed at {obs[0]}")
            case "nan_obs":
                obs[1] = np.nan
            case "nan_reward":
                reward = np.nan
            case "list_reward":
                reward = [1.0, 2.0]
            case "shape":
                obs = np.zeros(3)
            case "exit":
                sys.exit(0)
            case "list_info":
                return obs, reward, False, False, [1]
            case "old_api":
                return obs, reward, False, {}
        return obs, reward, False, False, {}


class SeedLog(Faulty):
    def reset(self, *, seed=None, options=None):
        with open("seeds.txt", "a") as log:
            log.write(f"{seed}\n")
        return super().reset(seed=seed)


class Jitter(gym.Wrapper):
    """CartPole with timing that no seed controls."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        if random.SystemRandom().random() < 0.005:
            time.sleep(0.01)
        return super().step(action)


class Choices(Faulty):
    action_space = spaces.Dict(say=spaces.Text(3))


class Loose(Faulty):
    """Legal or common, but untidy."""

    action_space = spaces.Box(-1, 1, ())

    def __init__(self, options):
        super().__init__()
        self.pay = options.pop("pay", 0)
        os.chdir(os.sep)

    def step(self, action):
        assert isinstance(action, np.ndarray)
        self.steps += 1
        reward = np.array([self.pay]) if self.np_random.random() < 0.5 else self.pay
        return np.zeros(2), reward, np.array([self.steps % 3 == 0]), 0, {"huge": 10**400, "\ud800": 1}


def one_fails():
    """The learner makes one first; of the actors, the first to try fails."""
    for name in ("learner", "actor"):
        with contextlib.suppress(FileExistsError):
            os.mkdir(name)
            assert name == "learner", "no licence left"
            break
    return Counter()


class Strict(gym.Env):
    """Five steps that pay 1. Two of its eight actions are legal, as its `source` says; any other raises."""

    action_space = spaces.Discrete(8)

    def __init__(self, source="info"):
        self.source = source
        mask = {"action_mask": spaces.MultiBinary(8)} if source == "observation" else {}
        self.observation_space = spaces.Dict(steps=spaces.Discrete(6), **mask)
        if source == "method":
            self.action_masks = lambda: self.legal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def observe(self):
        self.legal = self.np_random.permutation(8) < 2
        told = {"observation": {"steps": self.steps}, "info": {}, "method": {}}
        told[self.source]["action_mask"] = self.legal
        return told["observation"], told["info"]

    def step(self, action):
        assert self.legal[action]
        self.steps += 1
        observation, info = self.observe()
        return observation, 1.0, self.steps == 5, False, info


class Showing(gym.Env):
    """Observes a Box of bytes for each of `shapes`."""

    action_space = spaces.Discrete(2)

    def __init__(self, **shapes):
        boxes = {key: spaces.Box(0, 255, tuple(shape), np.uint8) for key, shape in shapes.items()}
        self.observation_space = spaces.Dict(boxes)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}


class Watched(gym.ObservationWrapper):
    """`Strict` with a camera. The stored runs in tests/fixtures depend on its spaces."""

    def __init__(self):
        super().__init__(Strict("observation"))
        self.observation_space = spaces.Dict(
            **self.env.observation_space, camera=spaces.Box(0, 255, (1, 20, 20), np.uint8)
        )

    def step(self, action):
        """Lenient, since format 1 knew no masks."""
        observation, _, *rest = super().step(self.unwrapped.legal.argmax())
        return observation, float(action == observation["steps"]), *rest

    def observation(self, observation):
        return observation | {"camera": self.np_random.integers(256, size=(1, 20, 20), dtype=np.uint8)}


class Depth(gym.Env):
    """One step, which pays 1 for the nearer half of a 20x20 image. Its values are `near` and `far`."""

    action_space = spaces.Discrete(2)

    def __init__(self, near, far, dtype="float32", high=np.inf):
        self.values = near, far
        self.observation_space = spaces.Box(0, high, (20, 20, 1), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        self.image = np.tile(np.roll(np.repeat(self.values, 10), 10 * self.side), (20, 1))[..., None]
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.side), True, False, {}
