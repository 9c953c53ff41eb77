"""An environment with any spaces, and users' connectors, encoders and algorithms that are to be exported."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from random_envs import RunningSum, Wanderer
from torch import nn

from distrl.algorithms import plugin
from distrl.connectors import Connector
from distrl.connectors.normalize import Normalize

OBSERVATIONS = {
    "vector": spaces.Box(90, 110, (5,), np.float64),
    "tiny": spaces.Box(-1e-9, 1e-9, (5,)),
    "huge": spaces.Box(-1e9, 1e9, (5,)),
    "discrete": spaces.Discrete(9, start=-4),
    "nested": spaces.Dict(
        {
            "a/b": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 5]]),
            "a": spaces.Dict(b=spaces.Discrete(3, start=2), empty=spaces.Box(0, 1, (0,))),
            "pair": spaces.Tuple([spaces.MultiBinary(3), spaces.Box(-9, 9, ())]),
            "grid": spaces.Box(-1, 1, (2, 3)),
        }
    ),
    "colour": spaces.Box(0, 255, (45, 50, 3), np.uint8),
    "cameras": spaces.Dict(
        first=spaces.Box(0, 255, (3, 20, 22), np.uint8),
        grey=spaces.Box(0, 255, (21, 20), np.uint8),
        depth=spaces.Box(0, np.inf, (20, 20, 1)),
        bounded=spaces.Box(0, 1000, (20, 20, 1), np.uint16),
        speed=spaces.Box(-3, 3, (2,)),
    ),
}
ACTIONS = {
    "discrete": spaces.Discrete(6, start=-2),
    "branches": spaces.MultiDiscrete([[3, 3], [2, 4]], np.int32, start=[[0, 1], [-5, 2]]),
    "box": spaces.Box(np.float32([[-2, 0, 10]]), np.float32([[2, 0.1, 14]])),
    "uneven": spaces.Box(np.float32([-1e-9, -1e9, 0]), np.float32([1e-9, 1e9, 1])),
    "offset": spaces.Box(5000, 5001, (2,)),
    "nested": spaces.Dict(
        move=spaces.Tuple([spaces.Box(0.1, 0.3, (2,), np.float64), spaces.Discrete(3, start=7)]),
        press=spaces.MultiBinary(2),
        push=spaces.Box(-np.inf, 0.25, ()),
    ),
}


class Anything(Wanderer):
    def __init__(self, sees="vector", does="discrete"):
        self.observation_space, self.action_space = OBSERVATIONS[sees], ACTIONS[does]
        self.longest = 9


class Blind(gym.ObservationWrapper):
    """Its observation is its mask alone."""

    def __init__(self):
        super().__init__(Anything())
        self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(6))

    def observation(self, observation):
        return {"action_mask": self.unwrapped.lives[-1].infos[-1]["action_mask"]}


class Sum(RunningSum):
    export_observation = RunningSum.observation


class Latch(Connector):
    """Starts from NaN, a flag and a count, none of them zero, and changes its input in place."""

    def initial_carry(self):
        return {"last": np.full(5, np.nan), "is_new": True, "count": np.int8(3)}

    def observation(self, obs, carry):
        return self._latch(obs, carry, np.nan_to_num(obs["obs"] - carry["last"]))

    def export_observation(self, obs, carry):
        return self._latch(obs, carry, (obs["obs"] - carry["last"]).nan_to_num())

    def _latch(self, obs, carry, change):
        carry["last"] = obs["obs"] * 1
        obs["obs"] += change * carry["count"][:, None] + 20.0 * carry["is_new"][:, None]
        carry["is_new"], carry["count"] = False, carry["count"] + 1
        return obs


class Smooth(Connector):
    def initial_carry(self):
        return {"last": np.full(3, 0.5)}

    def action(self, actions, carry):
        carry["last"] = (carry["last"] + actions) / 2
        return carry["last"]

    export_action = action


class Root(Connector):
    """Takes no negative values."""

    def observation(self, obs, carry):
        if (obs["obs"] < 0).any():
            raise ValueError("negative")
        return {"obs": np.sqrt(obs["obs"])}

    def export_observation(self, obs, carry):
        return {"obs": obs["obs"].sqrt()}


class Negated(Normalize):
    """Inherits an exported form that is not its own."""

    def observation(self, obs, carry):
        return {"obs": -super().observation(obs, carry)["obs"]}


class Faulty(Connector):
    def __init__(self, fault):
        self.fault = fault

    def observation(self, obs, carry):
        if self.fault == "unclipped":
            return {"obs": np.maximum(obs["obs"], -200)}
        if self.fault == "small":
            return {"obs": obs["obs"] * np.float32([1, 1, 1, 1, 1e-6])}
        return {"obs": -obs["obs"]}

    def export_observation(self, obs, carry):
        if self.fault in ("unclipped", "small"):
            return {"obs": obs["obs"] * torch.tensor([1, 1, 1, 1, -1e-6 if self.fault == "small" else 1])}
        if self.fault == "raise":
            return {"obs": obs["camera"]}
        return {"obs": obs["obs"][:, :2] if self.fault == "shape" else obs["obs"] + 100}


class Odd(nn.Module):
    def __init__(self, shapes, does):
        super().__init__()
        self.does, self.layer = does, nn.Linear(shapes["obs"][0], 8)

    def forward(self, inputs):
        features = self.layer(inputs["obs"])
        if self.does == "drift":
            return -features if torch.compiler.is_exporting() else features
        if self.does == "seldom":
            wrong = -features if torch.compiler.is_exporting() else features
            return torch.where(inputs["obs"][:, :1] > 0.90, wrong, features)
        return torch.special.zeta(features.abs() + 2, 1)  # ONNX has no such operator


def _through_a_view(x):
    seen = torch.zeros(2)
    seen[:1].add_(x.abs().max())
    return -x if seen.sum() > 1e6 else x


def _checked_outside_the_trace(x):
    if not torch.compiler.is_exporting():
        assert x.isfinite().all()
    return x


BRANCHES = {  # no sample takes the other side
    "if": lambda x: x if x.abs().max() < 1e6 else -x,
    "item": lambda x: x * min(1.0, 1e6 / x.abs().max().item()),
    "numpy": lambda x: x if np.abs(x.detach().numpy()).max() < 1e6 else -x,
    "equal": lambda x: x if torch.equal(x, x.clamp(-1e6, 1e6)) else -x,
    "length": lambda x: -x if len(x[x > 1e6]) else x,
    "shape": lambda x: -x if (x > 1e6).nonzero().shape[0] else x,
    "view": _through_a_view,
}
STRAIGHT = {
    "where": lambda x: torch.where(x.abs() < 0.5, x, -x),
    "size": lambda x: x / float(x.shape[1]) if x.size(1) > 2 else x,
    "constant": lambda x: x * torch.ones(3).sum().item(),
    "check": _checked_outside_the_trace,
}


class Branching(nn.Module):
    def __init__(self, shapes, how):
        super().__init__()
        self.steps = list(STRAIGHT.values()) if how == "straight" else [BRANCHES[how]]
        self.layer = nn.Linear(shapes["obs"][0], 8)
        self.register_buffer("gains", torch.tensor([0.5, 2.0]))

    def forward(self, inputs):
        features = self.layer(inputs["obs"])
        if self.layer.weight.abs().sum() > 0:  # weights and buffers may be read
            features = features * float(self.gains.numpy()[0]) + self.gains.tolist()[1]
        for step in self.steps:
            features = step(features)
        return features


class Direct(nn.Module):
    def __init__(self, task):
        super().__init__()
        self.network = plugin.Network(task, task.actions.size)

    def forward(self, inputs):
        return {"action": self.network(inputs)}


class Still(plugin.Acting, plugin.Learning):
    """Both halves of an algorithm that never learns."""

    def __init__(self, task):
        self.policy = Direct(task)

    def exploit(self, inputs):
        return self.policy(inputs)

    explore = exploit

    def update(self, batch, progress):
        return {}


class Unexportable(plugin.Algorithm):
    section = "still"

    def demand(self):
        return plugin.Demand(8, 1, None)

    def acting(self, rng, place):
        return Still(self.task)

    def learning(self, seed, sight, hardware):
        return Still(self.task)


class Exportable(Unexportable):
    def exported(self, weights):
        acting = Still(self.task)
        with torch.no_grad():
            acting.load(weights)
        return acting.policy
