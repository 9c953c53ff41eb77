"""Stand-ins for batched simulators. Each follows one library's conventions, and all play the same task.

Environment i observes [step, i, last action], and earns its step number. With `falls`, an odd environment
terminates after 1 + i steps. All others reach the time limit. Each class reuses its buffers, and refuses to
exist twice in a process.
"""

import dataclasses
import math
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

LIMIT = 6
built = []  # every instance, in the order they were made


def open_instances():
    return [one for one in built if one.is_open]


def true_lengths(envs, falls=True):
    return np.array([min(1 + i, LIMIT) if falls and i % 2 else LIMIT for i in range(envs)])


class Task:
    def __init__(self, num_envs, device, falls=True):
        assert not open_instances(), "a simulation exists already"
        built.append(self)
        self.is_open, self.num_envs, self.device, self.falls = True, num_envs, device, falls
        self.max_episode_length = LIMIT
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.index = torch.arange(num_envs, device=device)
        self.state, self.reward = (
            torch.zeros(num_envs, 3, device=device),
            torch.zeros(num_envs, device=device),
        )
        self.fell, self.timed_out = torch.zeros(2, num_envs, dtype=torch.bool, device=device)
        self.state[:, 1] = self.index
        self.extras, self.seeds = {}, []

    def advance(self, actions):
        assert self.is_open and actions.dtype == torch.float32 and actions.shape == (self.num_envs, 1)
        self.episode_length_buf += 1
        self.state[:, 0] += 1
        self.state[:, 2] = actions[:, 0]
        self.reward[:] = self.state[:, 0]
        self.fell[:] = (self.index % 2 == 1) & (self.state[:, 0] > self.index) & self.falls
        self.timed_out[:] = self.episode_length_buf >= self.max_episode_length
        return self.fell | self.timed_out

    def restart(self, rows):
        self.episode_length_buf *= ~rows
        self.state[:, ::2] *= ~rows[:, None]

    def start(self, seed):
        self.seeds.append(seed)
        self.restart(self.index >= 0)

    def groups(self, first="policy"):
        return {first: self.state, "second": self.state[:, :2] * 2}

    def close(self):
        self.is_open = False


class Tensors(Task, VectorEnv):
    """A Gymnasium vector environment in torch, which resets in the same step."""

    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    single_action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs=1, device="cpu", final=True, falls=True, render_mode=None):
        super().__init__(num_envs, device, falls)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_fps": 10}
        self.final, self.render_mode = final, render_mode

    def reset(self, *, seed=None, options=None):
        self.start(seed)
        return self.state, {}

    def step(self, actions):
        done = self.advance(actions)
        info = {"bonus": self.reward * 2} | ({"final_obs": self.state.clone()} if self.final else {})
        self.restart(done)
        return self.state, self.reward, self.fell, self.timed_out, info

    def render(self):
        return (self.state[:, 0, None, None, None] * 40).to(torch.uint8).expand(-1, 16, 16, 3)


class Groups:
    """Like a TensorDict, it has items and is no dict."""

    def __init__(self, tensors):
        self.items = tensors.items


class Rsl(Task):
    """rsl_rl's interface: no reset and no spaces. `old` is that of its version 2."""

    num_actions = 1

    def __init__(self, num_envs, device, final=True, falls=True, old=False):
        super().__init__(num_envs, device, falls)
        self.final, self.old = final, old

    def get_observations(self):
        return (self.state, {"observations": self.groups()}) if self.old else Groups(self.groups())

    def step(self, actions):
        done = self.advance(actions)
        extras = {
            "time_outs": self.timed_out & ~self.fell,
            "log": {"/speed": self.index.float(), "level": 2.5},
        }
        if self.final and not self.old:
            extras["final_obs"] = Groups({key: one.clone() for key, one in self.groups().items()})
        self.restart(done)
        if self.old:
            return self.state, self.reward, done.long(), extras | {"observations": self.groups()}
        return Groups(self.groups()), self.reward, done.long(), extras


class Isaac(Task, gym.Env):
    """Isaac Lab's: a `gym.Env` with batched spaces, and one dict of extras whose entries grow stale."""

    is_vector_env = True

    def __init__(self, cfg):
        super().__init__(cfg.num_envs, cfg.device)
        self.cfg, box = cfg, partial(gym.spaces.Box, -np.inf, np.inf)
        self.single_observation_space = gym.spaces.Dict(policy=box((3,)))  # it leaves out a group
        self.single_action_space = box((1,))
        self.observation_space, self.action_space = box((cfg.num_envs, 3)), box((cfg.num_envs, 1))

    def reset(self, seed=None, options=None):
        self.start(seed)
        return self.groups(), self.extras

    def step(self, action):
        if (done := self.advance(action)).any():
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {key: one.clone() for key, one in self.groups().items()}
            self.extras["log"] = {f"Episode_Reward/term_{i}": torch.tensor(float(i)) for i in range(40)}
            self.restart(done)
        return self.groups(), self.reward, self.fell, self.timed_out, self.extras


def isaac(num_envs, device, final=True, finite=False):
    cfg = SimpleNamespace(num_envs=num_envs, device=device, compute_final_obs=final, is_finite_horizon=finite)
    return gym.make("StandInIsaac-v0", cfg=cfg)


def bounded_isaac(num_envs, device):
    env = isaac(num_envs, device)
    env.single_action_space = gym.spaces.Box(-2, 2, (1,))
    return env


@dataclasses.dataclass
class OwnBox:
    shape: tuple
    dtype: str = "float32"
    low: float = -math.inf
    high: float = math.inf


class Mjlab(Task):
    """mjlab's: no class of Gymnasium's, spaces of its own, and resets by index if `auto_reset` is off."""

    is_vector_env = True

    def __init__(self, num_envs, device, auto_reset=True):
        super().__init__(num_envs, device)
        self.cfg = SimpleNamespace(auto_reset=auto_reset, is_finite_horizon=False)
        self.single_observation_space = SimpleNamespace(
            spaces={"policy": OwnBox((3,)), "second": OwnBox((2,))}
        )
        self.single_action_space = OwnBox((1,))

    def reset(self, *, seed=None, env_ids=None, options=None):
        if env_ids is None:
            self.start(seed)
        else:
            self.restart(torch.isin(self.index, env_ids))
            self.fell[env_ids] = self.timed_out[env_ids] = False
        self.extras["log"] = {"Episode_Termination/count": 7 if env_ids is not None else 0}
        return self.groups(), self.extras

    def step(self, action):
        assert self.cfg.auto_reset or self.episode_length_buf.max() < LIMIT, "it must be reset first"
        done, self.extras["log"] = self.advance(action), {}
        if self.cfg.auto_reset:
            self.restart(done)
        return self.groups(), self.reward, self.fell, self.timed_out, self.extras


def fixed():
    return Tensors(5)


def usually_twelve(num_envs=12):
    return Tensors(num_envs)


def synchronous(num_envs, mode="NextStep", id="CartPole-v1"):
    return SyncVectorEnv([partial(gym.make, id)] * num_envs, autoreset_mode=mode)


class Serial(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, num_envs=1, device="/dev/tty0"):
        assert (num_envs, device) == (1, "/dev/tty0")

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, True, False, {}


class Hinted(gym.wrappers.TransformObservation):
    """A single environment with the groups of the simulators."""

    def __init__(self):
        space = gym.spaces.Dict(policy=Serial.observation_space, second=Serial.observation_space)
        super().__init__(Serial(), lambda value: {"policy": value, "second": value}, space)


def serial(device="/dev/tty0"):
    return Serial(device=device)


def single_after_all(num_envs=1):
    return gym.wrappers.TransformReward(Serial(), lambda reward: reward * num_envs)


def either(num_envs=1):
    return Serial() if num_envs == 1 else SyncVectorEnv([Serial] * num_envs)


gym.register("StandInIsaac-v0", Isaac, disable_env_checker=True)
gym.register("OnlyVector-v0", vector_entry_point="batched_envs:Tensors", kwargs={"falls": False})
