"""A table's rows put into episodes."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import MASK, Array, Arrays
from distrl.datasets.episodes import Episodes
from distrl.datasets.precision import narrowed
from distrl.datasets.requirements import report_skipped

_BLOCK_VALUES = 1 << 20


def assemble(source: str, ids: Sequence[Any], table: Arrays, skip_unfinished: bool) -> Episodes:
    """`table` is as `mark_episodes` leaves it, and is changed in place to save memory."""
    table["obs"] = narrowed(table["obs"])
    _take(table, np.lexsort([table[field] for field in ("step", "episode") if field in table]))
    lengths = np.bincount(table["episode"])
    episodes = _episodes(source, ids, lengths, table)
    is_end = table["terminated"] | table["truncated"]
    if "step" in table:
        _require_counted(episodes, table["step"])
    episodes.refuse(
        np.roll(is_end & ~episodes.is_last, 1),
        "an episode goes on after its end",
        "If ids are reused, make them unique, or join columns as in --column episode_id=run,episode.",
    )
    if "next_obs" in table:
        _require_continuous(episodes, table.pop("next_obs"))
    is_finished = is_end[episodes.is_last]
    if is_finished.all() or not skip_unfinished:
        return episodes
    report_skipped(source, list(compress(ids, ~is_finished)), len(ids))
    _take(table, is_finished[table["episode"]])
    return _episodes(source, list(compress(ids, is_finished)), lengths[is_finished], table)


def _take(table: Arrays, rows: Array) -> None:
    for field in table:
        table[field] = table[field][rows]


def _episodes(source: str, ids: Sequence[Any], lengths: Array, table: Arrays) -> Episodes:
    last = np.cumsum(lengths) - 1
    return Episodes(
        source=source,
        ids=ids,
        lengths=lengths,
        is_cut=~table["terminated"][last],
        is_open=~(table["terminated"][last] | table["truncated"][last]),
        obs={"obs": table["obs"]},
        action=table["action"],
        reward=table["reward"],
        log_prob=np.log(table["action_prob"]) if "action_prob" in table else None,
        mask=table.get(MASK),
        rows=table["rows"],
    )


def _require_counted(episodes: Episodes, step: Array) -> None:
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
