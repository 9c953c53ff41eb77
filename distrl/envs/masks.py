"""Finds and checks action masks, which say which discrete actions are legal."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np

from distrl.core.specs import MASK, Array
from distrl.envs.results import StepError

if TYPE_CHECKING:  # workers do without pydantic
    from distrl.core.spaces import Actions

MaskSource = Literal["observation", "info", "method", "none"]


def has_mask_method(env: Any) -> bool:
    return isinstance(env, gym.Env) and env.has_wrapper_attr("action_masks")


def find_mask(source: MaskSource, env: Any, observation: Any, info: Any) -> Any:
    """Returns the mask as the environment gives it, unchecked."""
    if source == "method":
        found = env.get_wrapper_attr("action_masks")
        return found() if callable(found) else found
    try:
        return (observation if source == "observation" else info)[MASK]
    except (KeyError, IndexError, TypeError):
        raise StepError(
            f"the {source} has no '{MASK}'. Give one at every step and reset, or set {MASK}=none"
        ) from None


def require_no_mask(infos: Iterable[Any]) -> None:
    """Refuses a mask from `step` in a run whose first `reset` gave none."""
    for info in infos:
        if info and MASK in info:
            raise StepError(
                f"step() gives info['{MASK}'], but the first reset() gave none. Return one from every "
                f"reset() too, or set {MASK}=none to let the policy take any action"
            )


class _ActionTree(NamedTuple):
    """The nesting and the discrete branches of an action space, in a form that needs no pydantic."""

    branches: tuple[int, ...]
    parts: tuple["_ActionTree", ...] = ()  # of a Dict or Tuple
    keys: tuple[str | int, ...] = ()

    @staticmethod
    def of(actions: "Actions") -> "_ActionTree":
        if actions.kind != "nested":
            return _ActionTree(() if actions.kind == "box" else actions.choices)
        parts = tuple(map(_ActionTree.of, actions.parts))
        return _ActionTree(tuple(size for part in parts for size in part.branches), parts, actions.keys or ())


class MaskReader:
    """Checks and flattens masks. A mask is one flat array, or is nested like the action space."""

    def __init__(self, actions: "Actions") -> None:
        self._actions = _ActionTree.of(actions)
        self.branches = self._actions.branches
        self._offsets = np.cumsum(self.branches) - self.branches
        self.size = sum(self.branches)

    def listed(self, masks: Sequence[Any]) -> Array:
        """Reads one mask for each environment, as bool [env, action]."""
        return self._checked(np.array([self._flat(mask) for mask in masks]).reshape(len(masks), self.size))

    def batched(self, masks: Any, acting: Array) -> Array:
        """Reads a vector environment's masks. Rows that are not `acting` [env] allow every action."""
        if not self.is_batch(masks, len(acting)):
            raise StepError(f"the vector form's {MASK} should be [env, {self.size}]; or set vectorize=false")
        return self._checked(np.where(acting[:, None], masks.reshape(len(acting), -1), 1))

    def is_batch(self, masks: Any, envs: int) -> bool:
        return isinstance(masks, np.ndarray) and masks.dtype.kind in "biuf" and masks.size == envs * self.size

    def _flat(self, mask: Any) -> Array:
        try:
            is_plain = isinstance(mask, np.ndarray) and mask.dtype != object
            flat: Array = mask.ravel() if is_plain else np.concatenate([*_flat_pieces(mask, self._actions)])
        except (KeyError, TypeError, ValueError):
            flat = np.array([None])
        if flat.dtype.kind not in "biuf" or len(flat) != self.size:
            raise StepError(
                f"the {MASK} is {reprlib.repr(mask)}, but should have one value for each of the "
                f"{' + '.join(map(str, self.branches))} discrete actions. To do without it, set {MASK}=none"
            )
        return flat

    def _checked(self, values: Array) -> Array:
        legal: Array = values == 1
        if (odd := ~legal & (values != 0)).any():
            raise StepError(f"the {MASK} holds {values[odd][0]}; use 1 for a legal action and 0 for the rest")
        has_choice = np.logical_or.reduceat(legal, self._offsets, axis=1)
        if not has_choice.all():
            branch = f" of branch {np.argwhere(~has_choice)[0, 1]}" if len(self.branches) > 1 else ""
            raise StepError(
                f"the {MASK} forbids every action{branch}. Leave one legal, such as a pass, "
                f"or set {MASK}=none"
            )
        return legal


def _flat_pieces(mask: Any, space: _ActionTree | None) -> Iterator[Array]:
    if isinstance(mask, Mapping) and space and space.parts:
        for key, part in zip(space.keys, space.parts, strict=True):
            if part.branches:
                yield from _flat_pieces(mask[key] if mask[key] is not None else _all_legal(part), part)
    elif isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        parts = space.parts if space and len(space.parts) == len(mask) else ()
        for index, piece in enumerate(mask):
            if piece is not None:
                yield from _flat_pieces(piece, parts[index] if parts else None)
            elif parts:
                yield _all_legal(parts[index])
    else:
        yield np.ravel(mask)


def _all_legal(space: _ActionTree) -> Array:
    """Returns the mask that Gymnasium writes as None."""
    return np.ones(sum(space.branches), bool)
