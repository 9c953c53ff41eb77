"""Takes what a user gives a policy, for one observation or for a batch, apart into rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrl.core.errors import InputError
from distrl.core.spaces import Actions, DiscreteActions, ObservationPart, action_leaves_with_paths
from distrl.core.specs import Array
from distrl.envs.nested import to_numpy
from distrl.envs.results import StepError


class GivenSteps(NamedTuple):
    """Each field has an item for each row, which is None where nothing was given."""

    observations: Sequence[Any]
    infos: Sequence[Any]
    rewards: Sequence[Any]
    masks: Sequence[Any]

    @staticmethod
    def of_one(*given: Any) -> "GivenSteps":
        return GivenSteps(*([one] for one in given))

    @staticmethod
    def of_agents(observations: Mapping[Any, Any], *others: Any) -> "GivenSteps":
        return GivenSteps(*(by_agent(one, observations) for one in (observations, *others)))

    @staticmethod
    def of_batch(
        part: ObservationPart, observations: Any, infos: Any, rewards: Any, masks: Any
    ) -> "GivenSteps":
        """Each is a list, or is nested with leaves [row, ...] as a vector environment gives it."""
        observations = to_numpy(observations)
        if part.path and isinstance(observations, Mapping | tuple):
            if (leaf := _leaf(observations, part.path)) is None or not np.ndim(leaf):
                raise InputError(f"The batch's {part.name} is missing, or has no row for each observation.")
            observations = _unstacked(observations, len(leaf))
        if not _length(observations):
            raise InputError(f"The observations are {observations!r:.80}, but should be one row or more.")
        infos, rewards = (list(one) if isinstance(one, tuple) else one for one in (infos, rewards))
        others = {"infos": infos, "rewards": rewards, "action masks": masks}
        return GivenSteps(observations, *(rows(one, len(observations), name) for name, one in others.items()))


def by_agent(given: Any, agents: Mapping[Any, Any]) -> list[Any]:
    if not isinstance(given, Mapping | None):
        raise InputError("With observations by agent, give info, reward and action_mask by agent too.")
    return [(given or {}).get(name) for name in agents]


def is_batch(observation: Any, part: ObservationPart) -> bool:
    """Whether it has an axis more than one observation, as judged by one `part` of it."""
    if (leaf := _leaf(observation, part.path)) is None:
        return isinstance(observation, list | np.ndarray)
    try:
        shape = np.shape(to_numpy(leaf))
    except (ValueError, TypeError, RuntimeError):  # a list of tensors, or of rows that differ
        return True
    return len(shape) > len(part.shape) or math.prod(part.shape) == 1 < math.prod(shape)


def rows(given: Any, count: int, name: str) -> Sequence[Any]:
    """Splits what comes with a batch of `count` observations."""
    given = to_numpy(given)
    if (length := _length(given)) not in (None, count) and not isinstance(given, tuple):
        raise InputError(f"There are {length} {name} for {count} observations. Give one for each.")
    return _unstacked(given, count)


def flat_actions_of(actions: Sequence[Any], space: Actions) -> Array:
    """Actions of the environment's space as [row, value], in the order of `ActionValues`."""
    pieces: list[Array] = []
    for path, leaf in action_leaves_with_paths(space):
        size = 1 if isinstance(leaf, DiscreteActions) else math.prod(leaf.shape)
        try:
            values = np.array([to_numpy(_leaf(one, path)) for one in actions], float)
            pieces.append(values.reshape(len(actions), size))
        except (TypeError, ValueError):
            pieces.append(np.full(1, np.nan))
        if not np.isfinite(pieces[-1]).all():
            name = "action" + "".join(f"[{key!r}]" for key in path)
            raise StepError(f"{name} should have {size} finite number{'s' * (size > 1)} for each observation")
    return np.hstack(pieces)


def _leaf(nested: Any, path: Sequence[str | int]) -> Any:
    try:
        for key in path:
            nested = nested[key]
    except (LookupError, TypeError):
        return None
    return nested


def _length(given: Any) -> int | None:
    has_rows = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim)
    return len(given) if has_rows else None


def _unstacked(nested: Any, count: int) -> Sequence[Any]:
    """A value without a row for each, such as a simulator's log, goes to every row whole."""
    if isinstance(nested, Mapping) and nested:
        return [dict(zip(nested, row, strict=True)) for row in _unstacked(tuple(nested.values()), count)]
    if isinstance(nested, tuple) and nested and not all(isinstance(one, str) for one in nested):
        return list(zip(*(_unstacked(one, count) for one in nested), strict=True))
    each: Sequence[Any] = nested if _length(nested) == count else [nested] * count
    return each
