"""Actor-learner reinforcement learning.

run = distrl.train(env="CartPole-v1", steps=100_000)
policy = distrl.load_policy(run.dir)
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distrl.core.errors import DistrlError, InputError, RunError
from distrl.ope import ope  # `distrl.ope` is the function, and `from distrl.ope import ...` the package

# The rest is imported on use, so that the command line answers at once.
if TYPE_CHECKING:
    from distrl.agent.multi_policy import MultiPolicy
    from distrl.agent.policy import Policy
    from distrl.datasets.streaming import Episode
    from distrl.learner.live_run import LiveRun
    from distrl.learner.outcome import Run

__all__ = [
    "DistrlError",
    "InputError",
    "RunError",
    "evaluate",
    "export_onnx",
    "load_policy",
    "ope",
    "read_episodes",
    "start",
    "train",
]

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


def start(config: str | os.PathLike[str] | Mapping[str, Any] | None = None, **keys: Any) -> "LiveRun":
    """Start or resume a run as `train` does, but in the background, and return a handle that steers it.

    Args:
        config: A YAML file, a preset's name or a mapping.
        **keys: Config keys that override `config`, as for `train`.

    Returns:
        The handle, once the run is ready to train. Use it in a `with` block, or call its `wait` or `stop`.

    Raises:
        InputError: The config cannot be used.
        RunError: The run could not start.
    """
    started = time.monotonic()
    from distrl.config.sources import gather
    from distrl.learner import api

    return api.start(gather(config, keys), started)


def load_policy(
    run_dir: "str | os.PathLike[str] | Run | LiveRun",
    *,
    checkpoint: str | int | os.PathLike[str] = "latest",
    stochastic: bool = False,
    seed: int | None = None,
    policy: str | None = None,
) -> "Policy | MultiPolicy":
    """Load a run's policy with its connectors, on the CPU. It does not need the environment.

    Args:
        run_dir: The run's directory, a checkpoint's file, or the run itself.
        checkpoint: `latest`, `best`, a name that was given to `run.save`, a step that `keep_every` has kept,
            or a checkpoint's file.
        stochastic: Sample actions as in training. By default the policy takes its best action.
        seed: Fixes the draws of a stochastic policy.
        policy: The name of one of the run's policies. Without it, a run that has several gives a
            `MultiPolicy`, which acts for all agents.

    Raises:
        InputError: The directory has no checkpoint that can be read.
    """
    from distrl.agent.given_policy import checkpoint_of
    from distrl.agent.multi_policy import loaded

    return loaded(checkpoint_of(run_dir, checkpoint, is_stored=False), policy, stochastic, seed)


def evaluate(
    policy: "Policy | MultiPolicy | Run | LiveRun | str | os.PathLike[str]",
    env: Any = None,
    *,
    episodes: int = 20,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    checkpoint: str | int | os.PathLike[str] = "latest",
    stochastic: bool | None = None,
    max_steps: int | None = None,
    workers: int = 0,
    num_envs: int | None = None,
    simulations: int | None = None,
    opponent: str | os.PathLike[str] | Callable[..., Any] | None = None,
    opening: int | None = None,
    record: str | os.PathLike[str] | None = None,
    video: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Play whole episodes, or a match of a game, as `distrl eval` does.

    Args:
        policy: A loaded policy with any edits to its connectors, a run, a run's directory or a checkpoint's
            file. A loaded policy's own episode is not disturbed.
        env: Anything that `train` takes as `env`, or an instance of an environment, of a vector environment
            or of a batched simulator, which stays open. It gets the run's wrappers, and those of the run's
            `env_args` that it takes. By default it is the run's own, which gets the checkpoint's calls
            unless you give `env_args` or `wrappers`.
        episodes: The number of episodes.
        seed: Episode i is reset with `seed + i`.
        env_args: Arguments that are added to the run's, or that replace them.
        wrappers: A list in place of the run's. Give `[]` for an `env` that is wrapped already.
        checkpoint: Which of a run's checkpoints to use, as for `load_policy`.
        stochastic: Sample actions as in training. By default, only a policy that was loaded so does.
        max_steps: A cap on an episode's length. It defaults to the time limit, or to at least 10,000.
        workers: The number of processes that share the episodes, for a slow environment.
        num_envs: The most environments that a process opens. By default, as many as in training.
        simulations: The simulations in each of AlphaZero's searches. With 0, the network acts alone.
        opponent: In a game: `random`, `rollout`, `rollout:N`, the path of a run or a checkpoint, or a
            script, as a callable or as `module:function`.
        opening: The number of random moves that start a game.
        record: A recording to add the episodes to.
        video: An `.mp4`, `.webm` or `.gif` file to write.

    Returns:
        The dict that `distrl eval --json` prints, with `mean_return`, `std_return`, `success_rate` and more.

    Raises:
        InputError: An argument is invalid, or the environment does not fit the policy.
        RunError: The environment raised an exception.
    """
    from distrl.agent.given_policy import checkpoint_of
    from distrl.evaluation.api import EvalOptions, run_evaluation

    if stochastic is None:
        stochastic = getattr(policy, "_is_stochastic", False)
    options = EvalOptions(
        env=env,
        env_args=env_args,
        wrappers=wrappers,
        episodes=episodes,
        seed=seed,
        stochastic=stochastic,
        max_steps=max_steps,
        workers=workers,
        num_envs=num_envs,
        simulations=simulations,
        opponent=opponent,
        opening=opening,
        record=record,
        video=video,
    )
    return run_evaluation(checkpoint_of(policy, checkpoint, is_stored=bool(record)), options)[0].as_dict()


def export_onnx(
    policy: "Policy | Run | LiveRun | str | os.PathLike[str]", path: str | os.PathLike[str]
) -> None:
    """Write a policy as one ONNX file, as `distrl export` does.

    Args:
        policy: A loaded policy with any edits to its connectors, a run, or a run's directory. Of several
            policies, load one by its name.
        path: The file to write. Its name ends in `.onnx`.

    Raises:
        InputError: The policy cannot be exported, or the file cannot be written.
    """
    from distrl.agent.given_policy import checkpoint_of
    from distrl.export.target import checked_path

    target, checkpoint = checked_path(path), checkpoint_of(policy, "latest", is_stored=True).of_policy(None)
    from distrl.export.writing import export

    export(checkpoint, target)


def read_episodes(
    dataset: str | os.PathLike[str], *, columns: Mapping[str, str | list[str]] | None = None
) -> "Iterator[Episode]":
    """Give a dataset's episodes one at a time, as NumPy arrays. It does not need the environment.

    A recording is streamed, so it may be larger than memory. Its episodes come in the order in which they
    ended, followed by those that had not.

    Args:
        dataset: A recording, a run that has one, a table or a Minari dataset.
        columns: The dataset's own names for its columns, such as `{"reward": "r"}`.

    Raises:
        InputError: The dataset cannot be read.
    """
    from distrl.datasets import streaming

    return streaming.read_episodes(dataset, columns)
