"""Where a table's episodes begin and how they end, from whichever of the id, the flags and the step it has.

| It has        | An episode is                                    |
| an id         | the rows with that id                            |
| flags or step | rows up to a flag, or until the step starts anew |
| none of them  | one row                                          |
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array, Arrays
from distrl.datasets.table.cells import is_flag
from distrl.datasets.table.header import ENDS, Naming

Others = Mapping[str, Sequence[str]]  # by column, the first cells of those that hold no field

_MOST_DISTINCT = 2 / 3  # of its rows, in a column that could be an id or a counter
_IN_TURN = 0.9


def mark_episodes(table: Arrays, ids: Sequence[Any], others: Others, naming: Naming) -> Sequence[Any]:
    """Leaves `episode`, `terminated` and `truncated` in the table, and returns the episodes' ids."""
    steps, given = len(table["reward"]), {flag for flag in ENDS if flag in table}
    terminated, truncated, done = (table.pop(flag, np.zeros(steps, bool)) for flag in ENDS)
    if {"terminated", "done"} <= given:
        truncated, given = truncated | (done & ~terminated), given | {"truncated"}
    else:
        terminated = terminated | (done & ~truncated)
    is_end = terminated | truncated
    has_id, can_terminate = "episode" in table, bool(given - {"truncated"})
    if not has_id:
        table["episode"] = _numbers(table, is_end if given else None, others, naming)
        ids = range(table["episode"][-1] + 1)
    for flag, is_there in (("terminated", can_terminate), ("truncated", "truncated" in given)):
        if not (is_there or naming.is_none(flag)):
            _require_no_flags(flag, others)
    is_unflagged = _is_last(table) & ~is_end
    if given and not has_id and "step" not in table:
        is_unflagged[-1] = False  # only flags end these episodes, so the logger was stopped in the last
    if not given or not (can_terminate or naming.is_none("terminated")):
        terminated |= is_unflagged
    elif not ("truncated" in given or naming.is_none("truncated")):
        truncated |= is_unflagged
    table |= {"terminated": terminated, "truncated": truncated}
    return ids


def _numbers(table: Arrays, is_end: Array | None, others: Others, naming: Naming) -> Array:
    """[row] its episode's."""
    steps = len(table["reward"])
    if is_end is None and "step" not in table:
        if not naming.is_none("episode_id"):
            _require_unrelated(table, others)
        return np.arange(steps)
    is_first = np.zeros(steps, bool) if is_end is None else np.roll(is_end, 1)
    if "step" in table:
        is_first[1:] |= np.diff(table["step"]) <= 0
    elif is_end is not None:
        _require_not_in_turn(is_end, others)
    is_first[0] = False
    if not is_first.any() and (is_end is None or not is_end.any()):
        raise InputError(
            "it has no episode_id, and no flag or step shows where an episode ends. Name the id with "
            "--column episode_id=NAME or, if each row is a decision of its own, give --column "
            + " --column ".join(f"{field}=none" for field in ("episode_id", "step", *ENDS[:2]))
            + "."
        )
    return is_first.cumsum()


def _is_last(table: Arrays) -> Array:
    """[row] in its episode."""
    order = np.lexsort([table[field] for field in ("step", "episode") if field in table])
    is_last = np.empty(len(order), bool)
    is_last[order] = np.diff(table["episode"][order], append=-1) != 0
    return is_last


def _require_unrelated(table: Arrays, others: Others) -> None:
    repeating = [name for name, cells in others.items() if 1 < len(set(cells)) <= _MOST_DISTINCT * len(cells)]
    if names := repeating + ["next_obs"] * ("next_obs" in table):
        raise InputError(
            f"it has no episode_id, step or end flags, but {names[0][:40]!r} may join its rows into "
            "episodes. Name such a column, as in --column episode_id=NAME, step=NAME or done=NAME. If each "
            "row is a decision of its own, give --column episode_id=none."
        )


def _require_no_flags(flag: str, others: Others) -> None:
    for name, cells in others.items():
        if len(distinct := set(cells)) > 1 and all(map(is_flag, distinct)):
            raise InputError(
                f"there is no column {flag!r}, but {name[:40]!r} holds flags. Name yours with --column "
                f"{flag}=NAME or, if there is none, give --column {flag}=none."
            )


def _require_not_in_turn(is_end: Array, others: Others) -> None:
    """A vector environment logs a row for each of its environments in turn."""
    for name, cells in others.items():
        values = np.unique(cells, return_inverse=True)[1]
        period = values.max() + 1
        is_periodic = (
            1 < period <= len(values) / 2 and np.mean(values[period:] == values[:-period]) > _IN_TURN
        )
        at_ends = values[is_end[: len(values)]]
        # In episodes of one length a counter repeats too, but all their ends have the same value of it.
        if is_periodic and not is_end.all() and len(set(at_ends)) > 1:
            raise InputError(
                f"it has no episode_id, and {name[:40]!r} shows that rows of {period} sources take turns. "
                "Sort the rows by it, or add an episode_id. If they do follow each other, give --column "
                "episode_id=none."
            )
