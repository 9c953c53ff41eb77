"""Groups a table's rows into episodes, by whichever of the id, the flags and the step it has.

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
from distrl.datasets.episodes import Episodes
from distrl.datasets.table.columns import ENDS, ColumnNames
from distrl.datasets.table.numbers import is_flag

Others = Mapping[str, Sequence[str]]  # by column, the first cells of those that hold no field

_MAX_DISTINCT = 2 / 3  # as a share of its rows, in a column that could be an id or a counter
_MIN_PERIODIC = 0.9  # the share of its rows that repeat, in a column that names a vector's environments
_BLOCK_VALUES = 1 << 20


def group_rows(table: Arrays, ids: Sequence[Any], others: Others, names: ColumnNames) -> Sequence[Any]:
    """Sorts the table by episode, gives it `episode`, `terminated` and `truncated`, and returns the ids.

    The table is changed in place, to save memory.
    """
    given, has_id = table.keys() & ENDS, "episode" in table
    terminated, truncated, done = (table.pop(flag, np.zeros(len(table["rows"]), bool)) for flag in ENDS)
    if {"terminated", "done"} <= given:
        truncated, given = truncated | (done & ~terminated), given | {"truncated"}
    else:
        terminated = terminated | (done & ~truncated)
    if not has_id:
        table["episode"] = _episode_numbers(table, terminated | truncated if given else None, others, names)
        ids = range(table["episode"][-1] + 1)
    lacks_terminated = given <= {"truncated"} and not names.is_none("terminated")
    lacks_truncated = "truncated" not in given and not names.is_none("truncated")
    if lacks_terminated or lacks_truncated:
        _require_no_flags("terminated" if lacks_terminated else "truncated", others)

    table |= {"terminated": terminated, "truncated": truncated}
    order = np.lexsort([table[field] for field in ("step", "episode") if field in table])
    for field in table:
        table[field] = table[field][order]

    # An episode that ends without a flag has the one that the table lacks.
    is_unflagged = (np.diff(table["episode"], append=-1) != 0) & ~(table["terminated"] | table["truncated"])
    if given and not has_id and "step" not in table:
        is_unflagged[-1] = False  # only flags end these episodes, so the logger was stopped in the last
    if lacks_terminated or not given:
        table["terminated"] |= is_unflagged
    elif lacks_truncated:
        table["truncated"] |= is_unflagged
    return ids


def require_complete(episodes: Episodes, table: Arrays) -> None:
    """Refuses rows that are missing, repeated, or beyond their episode's end."""
    if "step" in table:
        _require_consecutive(episodes, table["step"])
    episodes.refuse(
        np.roll((table["terminated"] | table["truncated"]) & ~episodes.is_last, 1),
        "an episode goes on after its end",
        "If ids are reused, make them unique, or join columns as in --column episode_id=run,episode.",
    )
    if "next_obs" in table:
        _require_continuous(episodes, table["next_obs"])


def _episode_numbers(table: Arrays, is_end: Array | None, others: Others, names: ColumnNames) -> Array:
    """[row] the number of its episode, for a table without ids."""
    steps = len(table["reward"])
    if is_end is None and "step" not in table:
        if not names.is_none("episode_id"):
            _require_unrelated(table, others)
        return np.arange(steps)
    is_first = np.zeros(steps, bool) if is_end is None else np.roll(is_end, 1)
    if "step" in table:
        is_first[1:] |= np.diff(table["step"]) <= 0
    elif is_end is not None:
        _require_not_interleaved(is_end, others)
    is_first[0] = False
    if not is_first.any() and (is_end is None or not is_end.any()):
        raise InputError(
            "it has no episode_id, and no flag or step shows where an episode ends. Name the id with "
            "--column episode_id=NAME or, if each row is a decision of its own, give --column "
            + " --column ".join(f"{field}=none" for field in ("episode_id", "step", *ENDS[:2]))
            + "."
        )
    return is_first.cumsum()


def _require_unrelated(table: Arrays, others: Others) -> None:
    repeating = [name for name, cells in others.items() if 1 < len(set(cells)) <= _MAX_DISTINCT * len(cells)]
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


def _require_not_interleaved(is_end: Array, others: Others) -> None:
    """A vector environment logs a row for each of its environments in turn."""
    for name, cells in others.items():
        values = np.unique(cells, return_inverse=True)[1]
        period = values.max() + 1
        is_periodic = (
            1 < period <= len(values) / 2 and np.mean(values[period:] == values[:-period]) > _MIN_PERIODIC
        )
        at_ends = values[is_end[: len(values)]]
        # In episodes of one length a counter repeats too, but all their ends have the same value of it.
        if is_periodic and not is_end.all() and len(set(at_ends)) > 1:
            raise InputError(
                f"it has no episode_id, and {name[:40]!r} shows that rows of {period} sources take turns. "
                "Sort the rows by it, or add an episode_id. If they do follow each other, give --column "
                "episode_id=none."
            )


def _require_consecutive(episodes: Episodes, step: Array) -> None:
    is_first, rise = episodes.time == 0, np.diff(step, prepend=0)
    ignore = "If `step` does not count within an episode, give --column step=none."
    episodes.refuse(
        ~is_first & (rise == 0),
        "an episode repeats a step's number",
        f"Remove rows that are there twice, and give each episode an id of its own. {ignore}",
    )
    episodes.refuse(~is_first & (rise > 1), "steps are missing before the one", f"Add them. {ignore}")
    start = min(1, step.min())
    episodes.refuse(
        is_first & (step > start),
        f"an episode lacks its start, step {start}, and begins",
        f"Add its first steps, or remove it. {ignore}",
    )


def _require_continuous(episodes: Episodes, next_obs: Array) -> None:
    obs, ignore = episodes.obs["obs"], "To do without this check, give --column next_obs=none."
    if np.isnan(next_obs).all():
        return
    if next_obs.shape != obs.shape:
        raise InputError(
            f"{episodes.source}: obs has {obs.shape[1]} values, and next_obs {next_obs.shape[1]}. {ignore}"
        )
    differs = np.zeros(episodes.steps, bool)
    slack = np.minimum(1e-4, 1e-2 * np.maximum(obs.max(0), -obs.min(0)))  # less for a column of small values
    size = 1 + _BLOCK_VALUES // obs.shape[1]
    for start in range(0, episodes.steps - 1, size):
        block = slice(start, min(start + size, episodes.steps - 1))
        following = obs[1:][block]
        differs[block] = ~(np.abs(next_obs[block] - following) <= slack + 1e-3 * np.abs(following)).all(1)
    episodes.refuse(
        differs & ~episodes.is_last,
        "next_obs is not the obs of the episode's next row",
        f"Add the rows that are missing, or put them in order. {ignore}",
    )
