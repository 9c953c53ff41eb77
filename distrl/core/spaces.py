"""An environment's spaces in a plain form, which can be compared, sent and stored."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Union

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from distrl.core.specs import MASK, PLAYERS, Column, Columns

# Spaces often write "no bound" as the largest float, so a bound beyond this counts as none.
LARGEST_REAL_BOUND = 1e30
MAX_SPACE_VALUES = 1 << 26  # of an observation or an action, with discrete values one-hot
_FLOATS = {np.dtype(code).name for code in np.typecodes["Float"]}
_INTEGERS = {np.dtype(code).name for code in np.typecodes["AllInteger"] + "?"}


class _Description(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class ObservationPart(_Description):
    """One leaf of an observation. `Column` explains the fields."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    choices: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    peak: float | None = None
    is_bytes: bool = False

    @property
    def column(self) -> Column:
        dtype = "int64" if self.choices else "uint8" if self.is_bytes else "float32"
        return Column(self.shape, dtype, self.choices, self.starts, self.peak)

    @property
    def keys(self) -> list[str]:
        """The names by which a config can choose it: `a`, `a/b` and so on down its path."""
        return ["/".join(map(str, self.path[: depth + 1])) for depth in range(len(self.path))]

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)


class DiscreteActions(_Description):
    kind: Literal["discrete"] = "discrete"
    size: int
    start: int = 0

    @property
    def choices(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def starts(self) -> tuple[int, ...]:
        return (self.start,)


class MultiDiscreteActions(_Description):
    """Also stands for MultiBinary, and for a Box of whole numbers. `choices` and `starts` are flat."""

    kind: Literal["multi-discrete"] = "multi-discrete"
    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...]
    starts: tuple[int, ...]


class BoxActions(_Description):
    """A continuous Box. The bounds are flat, with None for no bound."""

    kind: Literal["box"] = "box"
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float | None, ...]
    high: tuple[float | None, ...]


class NestedActions(_Description):
    """A Dict space, or a Tuple space if `keys` is None."""

    kind: Literal["nested"] = "nested"
    keys: tuple[str | int, ...] | None
    parts: tuple["Actions", ...]


Actions = Annotated[
    Union[DiscreteActions, MultiDiscreteActions, BoxActions, NestedActions],  # noqa: UP007 (a forward reference)
    Field(discriminator="kind"),
]


LeafActions = DiscreteActions | MultiDiscreteActions | BoxActions


def action_leaves_with_paths(
    actions: Actions, path: tuple[str | int, ...] = ()
) -> Iterator[tuple[tuple[str | int, ...], LeafActions]]:
    if isinstance(actions, NestedActions):
        for key, part in zip(actions.keys or range(len(actions.parts)), actions.parts, strict=True):
            yield from action_leaves_with_paths(part, (*path, key))
    else:
        yield path, actions


def action_leaves(actions: Actions) -> Iterator[LeafActions]:
    if isinstance(actions, NestedActions):
        for part in actions.parts:
            yield from action_leaves(part)
    else:
        yield actions


@dataclass(frozen=True)
class ActionLayout:
    """An action as a policy sees it: a choice from 0 for each discrete branch, then continuous values."""

    branches: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    @staticmethod
    def of(actions: Actions) -> "ActionLayout":
        leaves = list(action_leaves(actions))
        boxes = [leaf for leaf in leaves if isinstance(leaf, BoxActions)]
        return ActionLayout(
            tuple(size for leaf in leaves if not isinstance(leaf, BoxActions) for size in leaf.choices),
            tuple(-math.inf if bound is None else bound for box in boxes for bound in box.low),
            tuple(math.inf if bound is None else bound for box in boxes for bound in box.high),
        )

    @property
    def continuous(self) -> int:
        return len(self.low)

    @property
    def size(self) -> int:
        """The length of a policy's output, which is that of an action with its choices one-hot."""
        return sum(self.branches) + self.continuous

    @property
    def is_one_choice(self) -> bool:
        return len(self.branches) == 1 and not self.continuous

    @property
    def column(self) -> Column:
        return Column((), "int64") if self.is_one_choice else Column((len(self.branches) + self.continuous,))


class Symmetry(_Description):
    """A permutation of a game's flat observation that keeps its value, with the matching one of actions."""

    observation: tuple[int, ...]
    action: tuple[int, ...]


class CentralInput(_Description):
    """What a central critic sees: the environment's `state()`, or all agents' observations joined."""

    source: Literal["state", "observations"]
    size: int


class Spaces(_Description):
    """All that a policy needs to know of its environment.

    With `agents`, the spaces are those of the first, and of every other that is not among the `others`.
    """

    observation: tuple[ObservationPart, ...]
    action: Actions
    agents: tuple[str, ...] = ()
    is_game: bool = False  # two players take turns, and one wins what the other loses
    symmetries: tuple[Symmetry, ...] = ()
    takes_turns: bool = False  # its agents act one at a time
    others: tuple["Spaces", ...] = ()  # each with the agents that have those spaces
    central: CentralInput | None = None

    @property
    def layout(self) -> ActionLayout:
        return ActionLayout.of(self.action)

    @property
    def slots_per_env(self) -> int:
        return len(self.agents) or 1

    @property
    def has_mask_key(self) -> bool:
        return any(part.path[:1] == (MASK,) for part in self.observation)

    def named_parts(self, without_mask: bool = False) -> dict[str, ObservationPart]:
        """By column name: `obs`, or for a nested space `obs/key/0` and the like."""
        kept = [part for part in self.observation if not (without_mask and part.path[:1] == (MASK,))]
        named: dict[str, ObservationPart] = {}
        for part in kept or self.observation:
            name = "/".join(map(str, ("obs", *part.path)))
            while name in named:  # a key may itself hold a slash
                name += "'"
            named[name] = part
        return named

    def columns(self, without_mask: bool = False) -> Columns:
        return {name: part.column for name, part in self.named_parts(without_mask).items()}

    def fit(self, found: "Spaces") -> bool:
        """Whether a policy made for these spaces can act in `found`.

        A policy that takes pixels as plain numbers, as after a wrapper has scaled them, accepts any pixels.
        """
        found = found.with_players() if self.agents and found.is_game else found
        found = found.model_copy(update={"central": self.central})  # acting does without it
        return self in (found, found.without_pixels())

    @property
    def has_several_players(self) -> bool:
        """Whether an opponent can take a side."""
        return self.is_game or len(self.agents) > 1

    def with_players(self) -> "Spaces":
        """A game's spaces for an algorithm that takes each player for an agent."""
        return self.model_copy(update={"agents": PLAYERS, "takes_turns": True})

    def by_kind(self) -> list["Spaces"]:
        """One for each group of agents that have equal spaces."""
        shared = {"takes_turns": self.takes_turns, "central": self.central}
        apart = {agent for one in self.others for agent in one.agents}
        first = tuple(agent for agent in self.agents if agent not in apart)
        others = (one.model_copy(update=shared) for one in self.others)
        return [self.model_copy(update={"agents": first, "others": ()}), *others]

    def of_agents(self, agents: Sequence[str]) -> "Spaces":
        """The spaces of the first of these agents, as if all of them had those and there were no others."""
        own = next(one for one in self.by_kind() if agents[0] in one.agents)
        return own.model_copy(update={"agents": tuple(agents)})

    def without(self, keys: Collection[str]) -> "Spaces":
        kept = [part for part in self.observation if not any(key in keys for key in part.keys)]
        return self.model_copy(update={"observation": tuple(kept)}) if keys else self

    def without_pixels(self) -> "Spaces":
        plain = [part.model_copy(update={"peak": None, "is_bytes": False}) for part in self.observation]
        return self.model_copy(update={"observation": tuple(plain)})

    def __str__(self) -> str:
        if self.others:
            return ", and ".join(map(str, self.by_kind()))
        observed = sum(part.column.size for part in self.observation)
        agents = f" for each of {len(self.agents)} agents" if len(self.agents) > 1 else ""
        agents += f" for {self.agents[0]}" if len(self.agents) == 1 else ""
        agents += " in turns" * self.takes_turns
        return f"{observed} observed values and {self.layout.size} {self.action.kind} actions{agents}"


def require_coherent(spaces: Spaces) -> None:
    """Raise ValueError if spaces from a file are inconsistent or too large."""
    for other in spaces.others:
        require_coherent(other)
    if spaces.central and not 0 < spaces.central.size <= MAX_SPACE_VALUES:
        raise ValueError("its central critic's input has an impossible size")
    parts = (*spaces.observation, *action_leaves(spaces.action))
    if not (spaces.observation and all(map(_is_coherent, parts)) and spaces.layout.size):
        raise ValueError("its spaces are not those of any environment")
    if max(sum(part.column.size for part in spaces.observation), spaces.layout.size) > MAX_SPACE_VALUES:
        raise ValueError(f"its spaces have over {MAX_SPACE_VALUES:,} values")


def _is_coherent(part: ObservationPart | DiscreteActions | MultiDiscreteActions | BoxActions) -> bool:
    def fits(shape: tuple[int, ...], *flat: tuple[object, ...]) -> bool:
        return min(shape, default=0) >= 0 and all(len(one) == math.prod(shape) for one in flat)

    if isinstance(part, BoxActions):
        return fits(part.shape, part.low, part.high) and part.dtype in _FLOATS
    if min(part.choices, default=1) < 1 or not all(-(2**63) <= start < 2**63 for start in part.starts):
        return False
    if isinstance(part, MultiDiscreteActions):
        return fits(part.shape, part.choices, part.starts) and part.dtype in _INTEGERS
    described = (part.choices, part.starts) if part.choices else ()
    return isinstance(part, DiscreteActions) or fits(part.shape, *described)
