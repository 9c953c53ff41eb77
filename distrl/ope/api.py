"""Checks the user's options, reads the dataset, and estimates the value of each of the user's policies."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distrl.agent.given_policy import checkpoint_of
from distrl.agent.policy import Policy
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import InputError, suggest
from distrl.datasets.episodes import Episodes
from distrl.datasets.opening import column_names, open_dataset
from distrl.envs.spaces import describe_actions
from distrl.ope.callables import callable_target
from distrl.ope.estimation import OPEResult, estimate
from distrl.ope.estimators import ESTIMATORS
from distrl.ope.models import find_model
from distrl.ope.target import OnProgress, no_progress
from distrl.ope.trained_policy import LoggedPolicyEvaluator

Stages = Callable[[str], OnProgress]  # starts a stage of the work, with that name

_DEFAULT_GAMMA = 0.99
_MAX_FOLDS = 32


@dataclass(frozen=True)
class OPEOptions:
    """The arguments of `distrl.ope` as the user gave them."""

    estimators: Sequence[str] = ESTIMATORS
    gamma: float | None = None
    folds: int = 5
    greedy: bool = False
    model: Any = "fqe"
    columns: Mapping[str, str] = field(default_factory=dict)
    skip_unfinished: bool = False
    seed: int = 0
    batched: bool = False
    action_space: Any = None


def estimate_policies(
    dataset: str,
    policies: Mapping[str, Any],
    options: OPEOptions,
    checkpoint: str | int | os.PathLike[str] = "latest",
    stages: Stages = lambda name: no_progress,
) -> list[OPEResult]:
    """Returns a result for each named policy. Options and checkpoints are checked before any slow fit."""
    policies = {name: _load_policy(policy, checkpoint) for name, policy in policies.items()}
    checkpoints = {name: policy for name, policy in policies.items() if isinstance(policy, Checkpoint)}
    estimators = _estimator_names(options.estimators)
    _require_integer("folds", options.folds, 2, _MAX_FOLDS)
    _require_integer("seed", options.seed, 0, 2**63)
    gamma, model = _gamma(options.gamma, checkpoints.values()), find_model(options.model)
    actions = None if options.action_space is None else describe_actions(options.action_space)

    episodes = load_episodes(dataset, options, stages("Reading"))
    evaluators = {}
    for name, trained in checkpoints.items():
        try:
            evaluators[name] = LoggedPolicyEvaluator(trained, episodes, options.greedy)
        except InputError as error:
            raise InputError(f"With the policy {name}: {error}") if len(policies) > 1 else error from None

    results = []
    for name, policy in policies.items():
        progress = stages(f"Running {name} on the logs")
        if name in evaluators:
            target = evaluators.pop(name).target(np.random.default_rng([options.seed, 1]), progress)
        else:
            target = callable_target(policy, episodes, options.greedy, options.batched, progress, actions)
        progress = stages(f"Fitting the Q model of {name}")
        result = estimate(target, estimators, gamma, options.folds, model, options.seed, progress)
        results.append(replace(result, summary={"dataset": dataset, "policy": name} | result.summary))
        del target  # free its arrays before the next policy's are made
    return results


def load_episodes(dataset: str, options: OPEOptions, progress: OnProgress = no_progress) -> Episodes:
    return open_dataset(dataset, column_names(options.columns), options.skip_unfinished, progress)


def _load_policy(policy: Any, checkpoint: str | int | os.PathLike[str]) -> Any:
    """Returns a `Checkpoint`, or the user's callable."""
    if isinstance(policy, Checkpoint) or callable(policy):
        return policy
    is_path = isinstance(policy, str | os.PathLike)
    if not (is_path or isinstance(policy, Policy)):
        raise InputError(f"policy is {policy!r:.80}, but should be a run's directory, or a callable.")
    # Of several policies, only some may be runs that have other checkpoints.
    is_one = isinstance(policy, Policy) or (is_path and os.path.isfile(os.path.expanduser(policy)))
    return checkpoint_of(policy, "latest" if is_one else checkpoint, is_stored=True)


def _estimator_names(given: Any) -> list[str]:
    listed = given if isinstance(given, list | tuple | set) else [given]
    names = list(dict.fromkeys(str(name).strip().lower() for name in listed))
    for name in names or [""]:
        if name not in ESTIMATORS:
            hint = f"{suggest(name, ESTIMATORS)} Choose among {', '.join(ESTIMATORS)}."
            raise InputError(f"There is no estimator '{name}'.{hint}")
    return names


def _require_integer(name: str, value: Any, low: int, high: int) -> None:
    if not (isinstance(value, int | np.integer) and low <= value <= high):
        raise InputError(f"{name} is {value!r}, but should be a whole number from {low} to {high}.")


def _gamma(given: Any, checkpoints: Iterable[Checkpoint]) -> float:
    if given is not None:
        if not (isinstance(given, int | float | np.number) and 0 <= given <= 1):
            raise InputError(f"gamma is {given!r}, but should be from 0 to 1.")
        return float(given)
    trained = sorted({checkpoint.config.gamma for checkpoint in checkpoints})
    if len(trained) > 1:
        raise InputError(f"The policies were trained with the discounts {trained}. Choose one with --gamma.")
    return trained[0] if trained else _DEFAULT_GAMMA
