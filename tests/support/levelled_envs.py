"""Environments of every kind that have levels, and say whether an episode was a success."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

LENGTH = 3


class Levels(gym.Env):
    """Pays its level, and observes the step and the level at which the episode began.

    Every third episode is a success at level 0, and none is at another. `key` is in the info of each step,
    or with `only_wins` just where it is true.
    """

    observation_space = spaces.Box(0, 99, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, key="is_success", only_wins=False):
        self.level, self.episodes, self.key, self.only_wins = 0, 0, key, only_wins

    def set_level(self, level, *, more=()):
        if level < 0:
            raise ValueError("no such level")
        self.level = level + sum(more)

    def reset(self, *, seed=None, options=None):
        self.episodes = 0 if seed is not None else self.episodes + 1
        self.age, self.began = 0, self.level
        return self._observe(), {"age": 0, self.key: False}

    def step(self, action):
        self.age += 1
        has_won = np.bool_(self.age == LENGTH and self.episodes % 3 == 0 and not self.began)
        info = {"age": self.age} | ({self.key: has_won} if has_won or not self.only_wins else {})
        return self._observe(), float(self.level), bool(has_won), self.age == LENGTH and not has_won, info

    def _observe(self):
        return np.array([self.age, self.began], np.float32)


class SavedLevels(Levels):
    """Its state leaves out the level, as a setting."""

    def get_state(self):
        return self.age, self.began, self.episodes

    def set_state(self, state):
        self.age, self.began, self.episodes = state


def wrapped(**arguments):
    return gym.wrappers.TimeLimit(gym.Wrapper(Levels(**arguments)), 9)


def vector(num_envs, mode="NextStep", kind="Sync", **arguments):
    make = getattr(gym.vector, f"{kind}VectorEnv")
    return gym.vector.VectorWrapper(make([lambda: wrapped(**arguments)] * num_envs, autoreset_mode=mode))


gym.register("Levels-v0", wrapped, vector_entry_point=vector)


def team(**arguments):
    """Two PettingZoo agents, each in a `Levels` of its own, inside a wrapper."""
    from pettingzoo import ParallelEnv
    from pettingzoo.utils import BaseParallelWrapper

    class Team(ParallelEnv):
        possible_agents = ("a", "b")
        observation_space = staticmethod(lambda agent: Levels.observation_space)
        action_space = staticmethod(lambda agent: Levels.action_space)

        def __init__(self):
            self.parts = {agent: Levels(**arguments) for agent in self.possible_agents}

        def set_level(self, level, *, more=()):
            for part in self.parts.values():
                part.set_level(level, more=more)

        def reset(self, seed=None, options=None):
            self.agents = list(self.parts)
            return self._by_agent(part.reset(seed=seed) for part in self.parts.values())

        def step(self, actions):
            results = self._by_agent(part.step(0) for part in self.parts.values())
            self.agents = [agent for agent, part in self.parts.items() if part.age < LENGTH]
            return results

        def _by_agent(self, results):
            return tuple(dict(zip(self.parts, one, strict=True)) for one in zip(*results, strict=True))

    return BaseParallelWrapper(Team())


def tensors(num_envs, device, mode="SameStep", key="is_success", final_info=True):
    """`Levels` in torch. Its level is a Python number, which a graph of its step holds as a constant."""
    import torch

    class TensorLevels(gym.vector.VectorEnv):
        single_observation_space, single_action_space = Levels.observation_space, Levels.action_space
        set_level = Levels.set_level

        def __init__(self):
            self.num_envs, self.level = num_envs, 0
            self.metadata = {"autoreset_mode": AutoresetMode(mode), "capturable": True}
            self.age, self.began, self.episodes = (torch.zeros(num_envs, device=device) for _ in range(3))

        def reset(self, *, seed=None, options=None):
            if not options:
                self.episodes.fill_(-1)
            self._restart(options["reset_mask"] if options else self.age >= 0)
            return self._observe(), {}

        def step(self, actions):
            self.age += 1
            if mode == "NextStep":
                self._restart(self.age > LENGTH)
            done = self.age == LENGTH
            has_won = done & (self.episodes % 3 == 0) & (self.began == 0)
            info = {"age": self.age.clone(), key: has_won}
            if mode == "SameStep":
                self._restart(done)
                if final_info:
                    info = {"age": self.age, key: has_won & ~done, "final_info": info}
            return self._observe(), torch.full_like(self.age, self.level), has_won, done & ~has_won, info

        def _restart(self, which):
            self.episodes += which
            self.age.masked_fill_(which, 0)
            self.began.masked_fill_(which, self.level)

        def _observe(self):
            return torch.stack([self.age, self.began], 1)

    return TensorLevels()


def open_rollout(kind, *more):
    """A rollout of one of the `KINDS`, whose fragments have 36 steps."""
    import torch
    from builders import resolve, rollout_of

    from distrl.actor.tensor_rollout import TensorRollout
    from distrl.core.interfaces import Hardware
    from distrl.envs.batched import BatchedSimulator
    from distrl.learner.state import TrainState
    from distrl.telemetry.catalog import ACTOR_PHASES
    from distrl.telemetry.stopwatch import Stopwatch

    keys = "actors=1", "envs_per_actor=4", "ppo.rollout_length=36", "network.hidden=[4]"
    keys += (*f"env=levelled_envs:{KINDS[kind]}".split(), *more)
    if not kind.startswith("tensors"):
        return rollout_of(*keys)
    config, found = resolve(*keys)
    device, stopwatch = "cuda:0" if "GPU" in kind else "cpu", Stopwatch(*ACTOR_PHASES)
    simulator = BatchedSimulator(tensors(4, device, **config.env_args))
    rollout = TensorRollout(config, found, 7, stopwatch, 0.0, simulator, torch.device(device), "traced")
    rollout.load(TrainState(config, found, Hardware(device, "eager"), None).parameters)
    return rollout


KINDS = {
    "single": "wrapped env_workers=0",
    "workers in halves": "wrapped env_workers=2",
    "agents": "team env_workers=0",
    "agents in a worker": "team env_workers=1",
    "vector form": "Levels-v0",
    "vector, same step": "vector env_args.mode=SameStep",
    "vector, no resets": "vector env_args.mode=Disabled",
    "simulator through arrays": "tensors",
    "tensors": "tensors",
    "tensors without final_info": "tensors env_args.final_info=false",
    "tensors, next step": "tensors env_args.mode=NextStep",
    "tensors, no resets": "tensors env_args.mode=Disabled",
    "tensors on a GPU": "tensors",
}
