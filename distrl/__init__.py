"""Actor-learner reinforcement learning.

run = distrl.train(env="CartPole-v1", steps=100_000)
policy = distrl.load_policy(run.dir)
"""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from distrl.core.errors import DistrlError, InputError, RunError

# The rest is imported on use, so that the command line answers at once.
if TYPE_CHECKING:
    from distrl.agent.policy import Policy
    from distrl.learner.outcome import Run
    from distrl.offline.judgement import OPEResult

__all__ = ["DistrlError", "InputError", "RunError", "load_policy", "ope", "train"]

_IMPORTED_AT = time.monotonic()


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **keys: Any,
) -> "Run":
    """Train on this machine, or resume if `run_dir` holds this run.

    `config` is a YAML file, a preset's name or a mapping, and `keys` override it: `ppo={"epochs": 4}`.
    `env` may also be a function or class that makes an environment, even one from a script or a notebook.
    `callback` gets each row of metrics.jsonl, and stops the run by returning True.

    The result has `dir` and `summary`. Ctrl-C, SIGTERM and an exception in the callback save the run, and
    then take their usual course.
    """
    started = time.monotonic()
    from distrl.config.sources import gather
    from distrl.learner import api

    return api.train(gather(config, keys), callback, started)


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    checkpoint: Literal["latest", "best"] = "latest",
    stochastic: bool = False,
    seed: int | None = None,
) -> "Policy":
    """A run's policy with its connectors, on the CPU. It does not need the environment.

    The policy is noise-free unless `stochastic` is set; `seed` then fixes its draws.
    """
    from distrl.agent.policy import Policy, load_checkpoint

    return Policy(load_checkpoint(run_dir, checkpoint), stochastic, seed)


def ope(
    dataset: str | os.PathLike[str],
    policy: "str | os.PathLike[str] | Policy | Callable[[Any], Any]",
    *,
    estimators: Sequence[str] = ("dm", "is", "wis", "dr", "wdr"),
    gamma: float | None = None,
    folds: int = 5,
    greedy: bool = False,
    model: Any = "fqe",
    columns: Mapping[str, str] | None = None,
    skip_unfinished: bool = False,
    checkpoint: Literal["latest", "best"] = "latest",
    batched: bool = False,
    action_space: Any = None,
    seed: int = 0,
) -> "OPEResult":
    """Estimate a policy's discounted return from another's logged episodes, as `distrl ope` does.

    `policy` is a run's directory, a loaded policy, or any callable from an observation to an action, to a
    discrete action's probabilities, or to a distribution. With `batched` it gets many observations at once.
    `action_space` is the Gymnasium space of its actions, for a table that leaves that in doubt. `gamma` is by
    default the run's, and 0.99 for a callable. `model` is "fqe", "regression", or an object with `estimate_q`
    and `estimate_v`. `columns` maps our names to a table's. The result has `summary`, and in `episodes` each
    episode's values.
    """
    from distrl.evaluation.ope.api import Options, find_candidate, hear

    if not isinstance(dataset, str | os.PathLike):
        raise InputError(f"dataset is a {type(dataset).__name__}, but should be a path. Save it to a file.")
    options = Options(
        estimators, gamma, folds, greedy, model, columns or {}, skip_unfinished, batched, seed, action_space
    )
    is_path = isinstance(policy, str | os.PathLike)
    name = str(policy) if is_path else getattr(policy, "__name__", type(policy).__name__)
    (judgement,) = hear(os.fspath(dataset), {name: find_candidate(policy, checkpoint)}, options)
    for warning in judgement.summary["warnings"]:
        logging.getLogger(__name__).warning("%s", warning)
    return judgement
