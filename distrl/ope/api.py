"""One dataset, and the policies that are judged by it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from distrl.agent.policy import Policy, load_checkpoint
from distrl.checkpoint.file import Checkpoint
from distrl.core.consent import give_consent
from distrl.core.errors import InputError, blame, suggest
from distrl.core.imports import import_class
from distrl.datasets.episodes import Episodes
from distrl.datasets.opening import open_dataset
from distrl.envs.spaces import describe_actions
from distrl.ope.callables import callable_target
from distrl.ope.estimation import Method, OPEResult, judge
from distrl.ope.estimators import ESTIMATORS
from distrl.ope.logged_policy import LoggedPolicyEvaluator
from distrl.ope.models.fitting import MODELS
from distrl.ope.models.own import require_model
from distrl.ope.models.problem import MAX_FOLDS
from distrl.ope.validation import require_finite

Stages = Callable[[str], Callable[[float], None]]  # starts a stage of that name, which is told its share done
Candidate = Checkpoint | Callable[[Any], Any]

_USUAL_GAMMA = 0.99


def quietly(stage: str) -> Callable[[float], None]:
    return lambda share: None


@dataclass(frozen=True)
class Options:
    """As `distrl.ope` explains them."""

    estimators: Sequence[str] = ESTIMATORS
    gamma: float | None = None
    folds: int = 5
    greedy: bool = False
    model: Any = "fqe"
    columns: Mapping[str, str] = field(default_factory=dict)
    skip_unfinished: bool = False
    batched: bool = False
    seed: int = 0
    action_space: Any = None


def find_candidate(policy: Any, which: str) -> Candidate:
    if isinstance(policy, Policy):
        return policy._as_checkpoint()
    if callable(policy):
        return policy  # type: ignore[no-any-return]
    if not isinstance(policy, str | os.PathLike):
        raise InputError(f"policy is {policy!r:.80}, but should be a run's directory, or a callable.")
    path = Path(os.path.expanduser(policy))
    return Checkpoint.read(path) if os.path.isfile(path) else load_checkpoint(path, which)


def load_episodes(dataset: str, options: Options, stages: Stages = quietly) -> Episodes:
    if not isinstance(options.columns, Mapping):
        raise InputError(
            f"columns is {options.columns!r:.80}, but should be a dict, such as {{'reward': 'r'}}."
        )
    columns = {
        str(ours): ",".join(map(str, theirs)) if isinstance(theirs, list | tuple) else str(theirs)
        for ours, theirs in options.columns.items()
    }
    episodes = open_dataset(dataset, columns, options.skip_unfinished, stages("Reading"))
    require_finite(episodes)
    return episodes


def hear(
    dataset: str, candidates: Mapping[str, Candidate], options: Options, stages: Stages = quietly
) -> list[OPEResult]:
    """Whatever is wrong with the options or with a checkpoint's fit is found before any model is fitted."""
    method = _method(options, list(candidates.values()))
    actions = None if options.action_space is None else describe_actions(options.action_space)
    episodes = load_episodes(dataset, options, stages)
    retracers = {}
    for name, candidate in candidates.items():
        try:
            if isinstance(candidate, Checkpoint):
                retracers[name] = LoggedPolicyEvaluator(candidate, episodes, options.greedy)
        except InputError as error:
            raise InputError(f"With the policy {name}: {error}") if len(candidates) > 1 else error from None
    judgements = []
    for name, candidate in candidates.items():
        advance = stages(f"Retracing {name}")
        if isinstance(candidate, Checkpoint):
            target = retracers.pop(name).target(np.random.default_rng([options.seed, 1]), advance)
        else:
            target = callable_target(candidate, episodes, options.greedy, options.batched, advance, actions)
        judged = judge(target, method, stages(f"Fitting {name}"))
        judgements.append(replace(judged, summary={"dataset": dataset, "policy": name} | judged.summary))
        del target
    return judgements


def _method(options: Options, candidates: list[Candidate]) -> Method:
    given = options.estimators if isinstance(options.estimators, list | tuple | set) else [options.estimators]
    names = list(dict.fromkeys(str(name).strip().lower() for name in given))
    for name in names or [""]:
        if name not in ESTIMATORS:
            known = ", ".join(ESTIMATORS)
            raise InputError(
                f"There is no estimator '{name}'.{suggest(name, ESTIMATORS)} Choose among {known}."
            )
    for name, value, least, most in (
        ("folds", options.folds, 2, MAX_FOLDS),
        ("seed", options.seed, 0, 2**63),
    ):
        if not (isinstance(value, int | np.integer) and least <= value <= most):
            raise InputError(f"{name} is {value!r}, but should be a whole number from {least} to {most}.")
    return Method(
        names, _gamma(options.gamma, candidates), options.folds, _model(options.model), options.seed
    )


def _gamma(given: Any, candidates: list[Candidate]) -> float:
    if given is not None:
        if not (isinstance(given, int | float | np.number) and 0 <= given <= 1):
            raise InputError(f"gamma is {given!r}, but should be from 0 to 1.")
        return float(given)
    trained = sorted({one.config.gamma for one in candidates if isinstance(one, Checkpoint)})
    if len(trained) > 1:
        raise InputError(f"The policies were trained with the discounts {trained}. Choose one with --gamma.")
    return trained[0] if trained else _USUAL_GAMMA


def _model(model: Any) -> Any:
    if isinstance(model, str) and ":" in model:
        give_consent(model)
        kind = import_class(model, "model", object, "object")
        with blame("model", model):
            model = kind()
    if not (isinstance(model, str) and model in MODELS):
        require_model(model)
    return model
