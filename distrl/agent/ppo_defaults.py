"""The defaults with which PPO solves small tasks. They depend on the spaces, the time limit and `steps`."""

from distrl.agent.simulator_defaults import MANY_ENVS
from distrl.config.schema import Config
from distrl.config.sources import Tree, merged
from distrl.core.spaces import Spaces
from distrl.envs.probe import Probe

ADVANTAGE_FLOOR = 0.1
_CONTINUOUS_ACTIONS = {"gae_lambda": 0.97, "max_kl": 0.02, "clip_critic_apart": True}
_CORRELATION_TIME = 12.0
# Correlated noise biases the gradient, and a shorter run has too few steps left to make up for that.
_SHORTEST_CORRELATED_RUN = 300_000
_CONTINUOUS_ENTROPY = {"start": 0.006, "end": 0.0}
# With several joints, little noise settles on the first gait that works, and many epochs shrink it too soon.
_SEVERAL_VALUES = 3
_SEVERAL_JOINTS = {
    "epochs": 5,
    "entropy_weight": {"start": 0.001, "end": 0.0},
    "learning_rate": {"start": 7e-4, "end": 3e-5},
    "bounds_weight": 0.05,
}
_SEVERAL_JOINTS_NETWORK = {"hidden": [128, 128]}
# The noise of all joints adds up. If it costs more than staying alive earns, a policy learns to fall.
_SUM_OF_STDS, _LEAST_STD, _GREATEST_STD = 4.0, 0.5, 1.0
# A critic can learn the exact value of each of a few states, and those values are less noisy than returns.
_DISCRETE_STATE = {"gae_lambda": 0.8}
# A memory takes long to form, and until then the policy must not settle on its guesses.
_DISCRETE_ACTIONS_WITH_MEMORY = {"entropy_weight": 0.03, "max_kl": 0.05}
# Small steps, and a pull towards mixed actions and the recent past, keep self-play from going in circles.
_SELF_PLAY = {
    "rollout_length": 32,
    "minibatch_size": 1024,
    "epochs": 3,
    "learning_rate": {"start": 1e-3, "end": 0.0},
    "reference_weight": 0.5,
}
_SELF_PLAY_ENTROPY = 0.1  # if it falls, a long run forgets the positions that it no longer reaches
_SELF_PLAY_NETWORK = {"hidden": [256, 256], "activation": "relu"}
_SELF_PLAY_AGENTS = 128  # in all environments
_SHORTEST_HORIZON, _LONGEST_HORIZON = 100, 200
_HORIZONS_IN_EPISODE = 5  # as in TD-MPC2 (Hansen et al. 2024)


def small_task_defaults(asked: Config, probe: Probe, stored: Config | None, has_images: bool) -> Tree:
    """Nothing for images or a large simulator. A `stored` run that has the usual discount keeps it."""
    is_large = has_images or probe.simulator_envs * asked.actors >= MANY_ENVS
    may_resume = stored and not asked.init_from  # it keeps its own values, also with more environments
    if is_large and not may_resume:
        return {}
    layout = probe.spaces.layout
    has_joints = layout.continuous >= _SEVERAL_VALUES and not (layout.branches or has_images)
    correlates = _correlates(asked, has_joints)
    defaults: Tree = {"ppo": _settings(probe.spaces, bool(asked.network.memory), correlates)}
    if has_joints:
        std = round(min(max(_SUM_OF_STDS / layout.continuous, _LEAST_STD), _GREATEST_STD), 2)
        settings = _SEVERAL_JOINTS | {"initial_std": std}
        defaults = merged(defaults, {"ppo": settings, "network": _SEVERAL_JOINTS_NETWORK})
    if asked.self_play and not has_images:
        entropy = {} if layout.continuous else {"entropy_weight": _SELF_PLAY_ENTROPY}
        defaults = merged(defaults, {"ppo": _SELF_PLAY | entropy, "network": _SELF_PLAY_NETWORK})
    if probe.time_limit and not (stored and stored.gamma == Config.model_fields["gamma"].default):
        defaults["gamma"] = _discount(probe.spaces, probe.time_limit)
    return defaults


def self_play_envs(config: Config) -> int | None:
    """How many agents act at once by default, if that is not the usual number."""
    is_usual = config.algorithm != "ppo" or config.algorithm_settings.batch_size or config.network.convolves
    return _SELF_PLAY_AGENTS if config.self_play and not is_usual else None


def _correlates(asked: Config, has_joints: bool) -> bool:
    """A policy that is trained at the start has learned to cope with independent noise."""
    is_chosen = "correlated_steps" in asked.algorithm_settings.model_fields_set
    # Noise that lasts topples a walker before it has learned anything.
    is_useful = asked.steps >= _SHORTEST_CORRELATED_RUN and not has_joints
    return (is_chosen or is_useful) and not (asked.init_from or asked.demonstrations)


def _settings(spaces: Spaces, has_memory: bool, correlates: bool) -> Tree:
    settings: Tree = {"advantage_floor": ADVANTAGE_FLOOR}
    if spaces.layout.continuous:
        settings |= _CONTINUOUS_ACTIONS | {"correlation_time": _CORRELATION_TIME if correlates else 0.0}
    if not spaces.layout.branches:
        settings["entropy_weight"] = _CONTINUOUS_ENTROPY
    elif has_memory:
        settings |= _DISCRETE_ACTIONS_WITH_MEMORY
    return settings | (_DISCRETE_STATE if _has_discrete_state(spaces) else {})


def _discount(spaces: Spaces, time_limit: int) -> float:
    """Looks a share of the episode ahead, or all of it where the critic can be exact."""
    horizon = time_limit / (1 if _has_discrete_state(spaces) else _HORIZONS_IN_EPISODE)
    return round(1 - 1 / min(max(horizon, _SHORTEST_HORIZON), _LONGEST_HORIZON), 3)


def _has_discrete_state(spaces: Spaces) -> bool:
    """Whether the observation, apart from a mask, is a single choice."""
    return [len(part.choices) for part in spaces.named_parts(without_mask=True).values()] == [1]
