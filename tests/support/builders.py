"""Configs, fragments and collectors, made the way a run makes them."""

import gymnasium
import numpy as np

from distrl.actor.batches import Host
from distrl.actor.multi_agent_rollout import open_rollout
from distrl.actor.rollout import Rollout
from distrl.agent.policy import load_checkpoint
from distrl.agent.resolution import Request
from distrl.compute.device import computing_on
from distrl.config.sources import from_command_line, gather
from distrl.connectors import Pipeline
from distrl.core.episode_stats import RecentEpisodes
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Hardware
from distrl.envs.observations import ObservationReader
from distrl.envs.spaces import describe
from distrl.evaluation.episodes import evaluate
from distrl.learner.policies import PoliciesState, needs_policies_state
from distrl.learner.resuming import new_start
from distrl.learner.state import TrainState
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

ONE_POLICY = "policies={}"  # also where the agents' names differ


def resolve(*arguments):
    request = Request(from_command_line(arguments))
    return request.new_run, request.spaces


def model_and_collector(*arguments, mode="traced", device="cpu"):
    config, spaces = resolve("actors=1", ONE_POLICY, *arguments)
    model = TrainState(config, spaces, Hardware(device, mode), None)
    rollout = Rollout(config, spaces, 7, Stopwatch(*ACTOR_PHASES))
    rollout.load(model.parameters)
    return model, rollout


def rollout_of(*arguments, cores=1, greedy=False):
    """With an untrained policy. A `greedy` one draws nothing, so the order of its calls does not matter."""
    config, spaces = resolve(ONE_POLICY, *arguments)
    parameters = TrainState(config, spaces, Hardware("cpu", "eager"), None).parameters
    rollout = Rollout(config, spaces, 7, Stopwatch(*ACTOR_PHASES), host=Host(cores))
    rollout.load(parameters)
    if greedy:
        rollout._acting.explore = rollout._acting.exploit
    return rollout


def trained_here(config=None, **keys):
    """A deterministic PPO run's policy, without the cost of an actor's process: its seed, and its lag."""
    request = Request(gather(config, {"deterministic": True, "policies": {}, **keys}))
    run, spaces = request.new_run, request.spaces
    first_seed = int(np.random.default_rng([run.seed, 1]).integers(2**31 - 2**17))
    with computing_on("cpu", 1):
        model = TrainState(run, spaces, Hardware("cpu", "traced"), None)
        rollout = Rollout(run, spaces, first_seed, Stopwatch(*ACTOR_PHASES))
        rollout.load(model.parameters)
        episodes, goal = RecentEpisodes(), run.stop_return
        while model.progress.env_steps < run.steps:
            fragment = rollout.collect()
            rollout.load(model.parameters)
            model.update(fragment)
            recent = episodes.add(fragment, [0])
            if goal is not None and recent and recent.is_full and recent.mean_return >= goal:
                break
    return model.policy_snapshot()


def mean_return(run_dir, episodes=20, max_steps=None):
    """What `distrl eval` prints, without the cost of another process."""
    return evaluate(load_checkpoint(run_dir, "latest"), episodes, 0, False, max_steps).mean_return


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
        "episode_success": np.zeros(episodes, np.float32),
    }
    return Fragment(version, arrays)


def through(connectors, space, observations):
    """A list of observations after a pipeline of just these connectors."""
    described = describe(space, gymnasium.spaces.Discrete(2))
    read = ObservationReader(described.named_parts()).listed(observations)
    return Pipeline(connectors, described.columns(), len(observations)).observation(read)


def state_and_rollout(*arguments):
    """Of a run with several agents, whichever kinds of the two it needs."""
    config, spaces, stored = new_start(Request(from_command_line(["actors=1", *arguments])))
    kind = PoliciesState if needs_policies_state(config) else TrainState
    state = kind(config, spaces, Hardware("cpu", "traced"), stored)
    rollout = open_rollout(config, spaces, 7, Stopwatch(*ACTOR_PHASES))
    rollout.load(state.parameters)
    return state, rollout


def train_for(updates, state, rollout):
    """Returns the last update's metrics."""
    with computing_on("cpu", 1):
        for _ in range(updates):
            metrics = state.update(rollout.collect())
            rollout.load(state.parameters)
    return metrics
