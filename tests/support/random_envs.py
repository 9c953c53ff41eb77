"""Environments with random spaces and episode lengths, which write down all that happens in them."""

from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

from distrl.connectors import Column, Connector

LIVES = {}  # by (an environment's first seed, agent): its episodes


def random_space(rng, depth=0, box_axes=2):
    shape = tuple(rng.integers(1, 4, rng.integers(1, 3)).tolist())
    match rng.integers(6 if depth < 2 else 4):
        case 0:
            return spaces.Box(-1, 1, shape[:box_axes])
        case 1:
            return spaces.Discrete(rng.integers(1, 5), start=rng.integers(-3, 3))
        case 2:
            return spaces.MultiDiscrete(rng.integers(1, 4, shape), start=rng.integers(-2, 2, shape))
        case 3:
            return spaces.MultiBinary(shape)
        case 4:
            return spaces.Tuple([random_space(rng, depth + 1, box_axes) for _ in range(2)])
    return spaces.Dict({key: random_space(rng, depth + 1, box_axes) for key in "zab"})


def branches(space):
    """The number of choices of each discrete element, in Gymnasium's order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.values() if isinstance(space, spaces.Dict) else space
        return [size for part in inner for size in branches(part)]
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return (
        []
        if isinstance(space, spaces.Box)
        else np.ravel(getattr(space, "nvec", None) if space.shape else space.n).tolist()
    )


@dataclass
class Life:
    observations: list
    infos: list
    actions: list = field(default_factory=list)
    rewards: list = field(default_factory=list)
    is_over: bool = False
    is_terminated: bool = False


class Wanderer(gym.Env):
    """Observes {"rest": a random space, "camera": an image if asked for}. Its info has a mask and a bonus."""

    def __init__(self, layout=0, longest=7, camera=None, continuous=False):
        rng = np.random.default_rng(layout)
        image = {"camera": spaces.Box(0, 255, tuple(camera), np.uint8)} if camera else {}
        self.observation_space = spaces.Dict({"rest": random_space(rng, box_axes=1), **image})
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else random_space(rng, depth=1)
        self.longest = longest

    def reset(self, *, seed=None, options=None, agent=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
            self.lives = LIVES[seed, agent] = []
        self.left = self.np_random.integers(1, self.longest + 1)
        self.lives.append(Life([], []))
        return self.observe()

    def observe(self):
        info = {"bonus": self.np_random.normal()}
        if sizes := branches(self.action_space):
            masks = [
                (self.np_random.random(n) < 0.5) | (np.arange(n) == self.np_random.integers(n)) for n in sizes
            ]
            info["action_mask"] = np.concatenate(masks).astype(np.int8)
        self.lives[-1].observations.append(self.observation_space.sample())
        self.lives[-1].infos.append(info)
        return self.lives[-1].observations[-1], info

    def step(self, action):
        assert self.action_space.contains(action), action
        life, self.left = self.lives[-1], self.left - 1
        life.actions.append(action)
        life.rewards.append(self.np_random.normal())
        life.is_over, is_cut = self.left == 0, self.np_random.random() < 0.5
        life.is_terminated = life.is_over and not is_cut
        observation, info = self.observe()
        return observation, life.rewards[-1], life.is_terminated, life.is_over and is_cut, info


def _wanderers(num_envs, mode, **arguments):
    return SyncVectorEnv([partial(Wanderer, **arguments)] * num_envs, autoreset_mode=mode)


for _mode in AutoresetMode:
    gym.register(f"Wanderer{_mode.value}-v0", Wanderer, vector_entry_point=partial(_wanderers, mode=_mode))


class Crowd(ParallelEnv):
    """Three wanderers, who leave when their episodes end and come back at random."""

    possible_agents = ("ann", "bob", "cy")

    def __init__(self, **arguments):
        self.members = {agent: Wanderer(**arguments) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.members[agent].observation_space

    def action_space(self, agent):
        return self.members[agent].action_space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
            for index, (agent, member) in enumerate(self.members.items()):
                member.reset(seed=1000 * seed + index)
                member.lives = LIVES[seed, agent] = []
        self.agents = list(self.rng.permutation(self.possible_agents)[: self.rng.integers(1, 4)].tolist())
        starts = {agent: self.members[agent].reset() for agent in self.agents}
        return tuple({agent: start[part] for agent, start in starts.items()} for part in range(2))

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        steps = {agent: self.members[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not (step[2] or step[3])]
        for agent in self.possible_agents:
            if self.agents and agent not in actions and self.rng.random() < 0.3:
                observation, info = self.members[agent].reset()
                steps[agent] = observation, 0.0, False, False, info
                self.agents.insert(0, agent)
        return tuple({agent: step[part] for agent, step in steps.items()} for part in range(5))


class RunningSum(Connector):
    """Adds the sum of the episode's vectors so far, fading by `keep`."""

    def __init__(self, keep=0.5):
        self.keep = keep

    def setup(self, columns):
        self.shape = columns["obs"].shape
        return columns | {"obs/sum": Column(self.shape)}

    def initial_carry(self):
        return {"sum": np.zeros(self.shape)}

    def observation(self, obs, carry):
        carry["sum"] = self.keep * carry["sum"] + obs["obs"]
        return obs | {"obs/sum": carry["sum"]}


class CountSteps(Connector):
    """The action is the episode's step, whatever the policy says."""

    def initial_carry(self):
        return {"step": -1}

    def action(self, actions, carry):
        carry["step"] += 1
        return carry["step"]
