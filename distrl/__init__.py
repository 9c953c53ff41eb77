"""Actor-learner reinforcement learning.

run = distrl.train(env="CartPole-v1", steps=100_000)
policy = distrl.load_policy(run.dir)
"""

import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from distrl.core.errors import DistrlError, InputError, RunError
from distrl.ope import ope  # `distrl.ope` is the function, and `from distrl.ope import ...` the package

# The rest is imported on use, so that the command line answers at once.
if TYPE_CHECKING:
    from distrl.agent.policy import Policy
    from distrl.learner.outcome import Run

__all__ = ["DistrlError", "InputError", "RunError", "load_policy", "ope", "train"]

_IMPORTED_AT = time.monotonic()


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **keys: Any,
) -> "Run":
    """Train on this machine, or resume if `run_dir` already has this run.

    Ctrl-C, SIGTERM and an exception in the callback save the run, and then take their usual course.

    Args:
        config: A YAML file, a preset's name or a mapping.
        callback: Gets each row of metrics.jsonl as a dict, and stops the run by returning True.
        **keys: Config keys that override `config`, such as `ppo={"epochs": 4}`. `env` may also be a function
            or class that makes an environment, even one from a script or a notebook.

    Returns:
        The run, with its `dir` and `summary`.

    Raises:
        InputError: The config cannot be used.
        RunError: The run started and could not go on.
    """
    started = time.monotonic()
    from distrl.config.sources import gather
    from distrl.learner import api

    return api.train(gather(config, keys), callback, started)


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    checkpoint: str | int | os.PathLike[str] = "latest",
    stochastic: bool = False,
    seed: int | None = None,
) -> "Policy":
    """Load a run's policy with its connectors, on the CPU. It does not need the environment.

    Args:
        run_dir: The run's directory, or a checkpoint's file.
        checkpoint: `latest`, `best`, a name that was given to `run.save`, a step that `keep_every` has kept,
            or a checkpoint's file.
        stochastic: Sample actions as in training. By default the policy takes its best action.
        seed: Fixes the draws of a stochastic policy.

    Raises:
        InputError: The directory has no checkpoint that can be read.
    """
    from distrl.agent.policy import Policy, load_checkpoint

    return Policy(load_checkpoint(run_dir, checkpoint), stochastic, seed)
