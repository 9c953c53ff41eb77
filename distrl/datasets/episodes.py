"""Episodes laid end to end, as every kind of dataset is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.core.spaces import Spaces
from distrl.core.specs import Array, Arrays

MAX_STEPS = 50_000_000
MAX_BYTES = 16 << 30  # of a dataset's arrays
_MOST_PLACES = 5

Keys = tuple[str, ...]  # lead to one value of a table's object


@dataclass(frozen=True)
class Episodes:
    """An episode's value ends with its last step, so the observation after that is not kept.

    With `spaces`, `obs` has their `named_parts`. A table has no spaces, and one flat `obs` [step, value].
    """

    source: str  # names the dataset in messages
    ids: Sequence[Any]  # [episode]
    lengths: Array  # [episode] int64, at least 1
    is_cut: Array  # [episode] bool: truncated, and not terminated
    obs: Arrays  # [step, ...] raw
    action: Array  # [step, value] in the environment's terms: the leaves of its space, flat and in order
    reward: Array  # [step] float64
    log_prob: Array | None = None  # [step] float64, of the action under the behaviour policy
    mask: Array | None = None  # [step, choice] bool
    spaces: Spaces | None = None
    rows: Array | None = None  # [step] in a table, the row that a user would look for
    keys: Mapping[str, Sequence[Keys]] = field(default_factory=dict)  # of `obs` and `action`, if objects
    signals: Arrays = field(default_factory=dict)  # [step] further rewards, by their key in the info
    # Behind action connectors of the user's own, `log_prob` is that of the policy's `choice` [step, value].
    action_connectors: Sequence[Any] = ()
    choice: Array | None = None
    is_rounded: bool = False  # `obs` holds the float32 that a trained policy saw
    is_open: Array | bool = False  # [episode] cut where the log stops, and never by a time limit
    is_stopped_blindly: bool = False  # the log is known to have stopped without regard to their states

    @property
    def count(self) -> int:
        return len(self.lengths)

    @property
    def steps(self) -> int:
        return len(self.reward)

    @cached_property
    def starts(self) -> Array:
        """[episode] its first step's index."""
        starts: Array = np.cumsum(self.lengths) - self.lengths
        return starts

    @cached_property
    def episode(self) -> Array:
        """[step] its episode's index."""
        return np.arange(self.count).repeat(self.lengths)

    @cached_property
    def time(self) -> Array:
        """[step] its number within its episode, from 0."""
        time: Array = np.arange(self.steps) - self.starts[self.episode]
        return time

    @cached_property
    def is_last(self) -> Array:
        """[step]"""
        last: Array = self.time == self.lengths[self.episode] - 1
        return last

    def place(self, step: int) -> str:
        episode = f"episode {str(self.ids[self.episode[step]])[:60]!r}"
        return f"{episode}, step {self.time[step]}" if self.rows is None else f"row {self.rows[step]}"

    def refuse(self, is_wrong: Array, problem: str, fix: str) -> None:
        """Names the first steps where `is_wrong` [step, ...] holds, if there is one."""
        wrong = np.flatnonzero(is_wrong.reshape(self.steps, -1).any(1)).tolist()
        if wrong:
            places = "; ".join(self.place(step) for step in wrong[:_MOST_PLACES])
            more = f" and {len(wrong) - _MOST_PLACES:,} more" if len(wrong) > _MOST_PLACES else ""
            raise InputError(f"{self.source}: {problem} at {places}{more}. {fix}")


def key_names(keys: Sequence[Keys]) -> list[str]:
    return [".".join(one) for one in dict.fromkeys(keys) if one]
