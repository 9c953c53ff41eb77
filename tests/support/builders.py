"""Configs, fragments and collectors, made the way a run makes them."""

import gymnasium
import numpy as np

from distrl.connectors import Pipeline
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Hardware
from distrl.envs.observations import ObservationReader
from distrl.envs.spaces import describe
from distrl.runtime.collector import Collector
from distrl.runtime.config.resolution import Request
from distrl.runtime.config.sources import from_command_line
from distrl.runtime.model import Model
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch


def resolve(*arguments):
    request = Request(from_command_line(arguments))
    return request.new_run, request.spaces


def model_and_collector(*arguments, mode="traced", device="cpu"):
    config, spaces = resolve("actors=1", *arguments)
    model = Model(config, spaces, Hardware(device, mode), None)
    collector = Collector(config, spaces, 7, Stopwatch(*ACTOR_PHASES))
    collector.load(model.parameters)
    return model, collector


def random_fragment(rng, length, envs, version=0):
    """Fits CartPole's spaces."""
    terminated, truncated = rng.random((2, length, envs)) < 0.15
    episodes = np.count_nonzero(terminated | truncated)
    arrays = {
        "obs": rng.normal(size=(length + 1, envs, 4)).astype(np.float32),
        "action": rng.integers(2, size=(length, envs)),
        "log_prob": np.full((length, envs), np.log(0.5), np.float32),
        "reward": rng.normal(size=(length, envs)).astype(np.float32),
        "terminated": terminated,
        "truncated": truncated,
        "valid": np.ones((length, envs), bool),
        "final_obs": rng.normal(size=(episodes, 4)).astype(np.float32),
        "episode_return": rng.normal(size=episodes),
        "episode_length": rng.integers(1, 9, episodes),
    }
    return Fragment(version, arrays)


def through(connectors, space, observations):
    """A list of observations after a pipeline of just these connectors."""
    described = describe(space, gymnasium.spaces.Discrete(2))
    read = ObservationReader(described.named_parts()).listed(observations)
    return Pipeline(connectors, described.columns(), len(observations)).observation(read)
