"""Defaults for a batched simulator: its number of environments, and the settings that suit that number."""

import math

from distrl.algorithms import ALGORITHMS
from distrl.config.schema import Config
from distrl.config.sources import Tree, merged
from distrl.envs.source import NUM_ENVS, EnvSource

MANY_ENVS = 64  # from this many in all, the algorithm's `batched_defaults` apply
_DEVICE_ENVS = 256
_MIN_STEPS_OF_EACH_ENV = 200 * 24


def num_envs(asked: Config, source: EnvSource, actors: int) -> int:
    """The number to ask a simulator for. One that has a number of its own is not asked."""
    if "envs_per_actor" in asked.model_fields_set:
        return asked.envs_per_actor
    algorithm, settings = ALGORITHMS[asked.algorithm], asked.algorithm_settings
    total = algorithm.total_envs(settings)
    if any(getattr(settings, name) for name in algorithm.derived(settings, 1)):  # such as a batch size
        # So many environments may get shorter rollouts, and then more of them fill the batch.
        defaults = algorithm.batched_defaults(MANY_ENVS)
        unset = {name: one for name, one in defaults.items() if name not in settings.model_fields_set}
        many = algorithm.total_envs(settings.model_copy(update=unset))
        return math.ceil((many if many >= MANY_ENVS else total) / actors)
    parameters = source.batch_parameters()
    if type(default := parameters.get(NUM_ENVS)) is int and default > 1:
        return default
    return (
        _DEVICE_ENVS if "device" in parameters.keys() | asked.env_args.keys() else math.ceil(total / actors)
    )


def added_to(defaults: Tree, asked: Config, envs_per_actor: int) -> Tree:
    """Add a simulator's defaults to those for its spaces, which win in the algorithm's section."""
    algorithm, total = ALGORITHMS[asked.algorithm], asked.actors * envs_per_actor
    # An evaluation ends every episode of training, so none is made unasked.
    defaults = defaults | {"actors": asked.actors, "envs_per_actor": envs_per_actor, "eval_every": None}
    if total < MANY_ENVS or not (section := algorithm.batched_defaults(total)):
        return defaults
    settings = asked.algorithm_settings
    if (
        "learning_rate" in settings.model_fields_set
        and settings.learning_rate.start != settings.learning_rate.end
    ):
        section.pop("desired_kl", None)  # it would replace the user's schedule
    steps = max(Config.model_fields["steps"].default, _MIN_STEPS_OF_EACH_ENV * total)
    return merged({"steps": steps, algorithm.section: section}, defaults)
