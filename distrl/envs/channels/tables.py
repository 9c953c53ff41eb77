"""Reads and checks a channel, from its name or from tables that a user wrote."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from distrl.core.arguments import as_plain_json
from distrl.core.errors import InputError, suggest
from distrl.core.specs import Array
from distrl.envs.channels.channel import BUILT_IN, Channel

MAX_SIDE = 32  # states, inputs or outputs
NOTES = ("name", "description", "source", "capacity")  # keys that only document a channel
_TOLERANCE = 1e-6
_KEYS = ("law", "next_state", "allowed", "version")
_AXES = ("state", "input", "output")


def read_channel(channel: Any, alphabet: Any = None, origin: str = "env_args.channel") -> Channel:
    """`channel` is a built-in channel's name, or a mapping of tables. `origin` names it in errors."""
    channel, alphabet = as_plain_json(channel), as_plain_json(alphabet)
    if isinstance(channel, str):
        return _built_in(channel, 2 if alphabet is None else alphabet)
    if alphabet is not None:
        raise InputError(
            f"alphabet sizes a built-in channel, and {origin} has tables of its own. Leave it out."
        )
    try:
        return _from_tables(channel)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _built_in(name: str, alphabet: Any) -> Channel:
    if name not in BUILT_IN:
        raise InputError(
            f"'{name}' is not a built-in channel ({', '.join(BUILT_IN)}).{suggest(name, BUILT_IN)}"
        )
    if type(alphabet) is not int or not 2 <= alphabet <= MAX_SIDE:
        raise InputError(f"alphabet is {alphabet!r}, but should be a whole number from 2 to {MAX_SIDE}.")
    return BUILT_IN[name](alphabet)


def _from_tables(tables: Any) -> Channel:
    if not isinstance(tables, Mapping):
        raise InputError(
            "a channel should hold the tables `law` and `next_state`, each [state][input][output]."
        )
    for key in map(str, tables):
        if key not in (*_KEYS, *NOTES):
            raise InputError(f"unknown key '{key}'.{suggest(key, _KEYS)} The keys are {', '.join(_KEYS)}.")
    if (version := tables.get("version")) not in (None, 1, "1"):
        raise InputError(f"version is {version!r}, and this distrl reads version 1. Upgrade distrl.")
    for key in _KEYS[:2]:
        if tables.get(key) is None:
            raise InputError(
                f"the table `{key}` is missing. Give it as lists indexed [state][input][output]."
            )
    shape = _shape(tables["law"])
    allowed = _allowed(tables.get("allowed"), shape)
    law = _law(tables["law"], shape, allowed)
    return Channel(law, _next_state(tables["next_state"], law, allowed), allowed)


def _shape(law: Any) -> tuple[int, ...]:
    shape: list[int] = []
    for axis in _AXES:
        name = _cell("law", (0,) * len(shape))
        if not isinstance(law, list | tuple | np.ndarray) or not len(law):
            raise InputError(f"{name} should be a list, with an entry for each {axis}.")
        if len(law) > MAX_SIDE:
            raise InputError(f"{name} has {len(law)} {axis}s; the limit is {MAX_SIDE}.")
        shape.append(len(law))
        law = next((row for row in law if row is not None), None)
    return tuple(shape)


def _allowed(table: Any, shape: tuple[int, ...]) -> Array:
    allowed = np.ones(shape[:2], bool)
    if table is None:
        return allowed
    for index, entry in _entries("allowed", table, shape[:2]):
        if (number := _number(entry, flags=True)) not in (0, 1):
            raise InputError(f"{_cell('allowed', index)} is {entry!r}, but should be true or false.")
        allowed[index] = number
    for state in np.flatnonzero(~allowed.any(1)):
        raise InputError(f"allowed[{state}] forbids every input. Allow at least one in each state.")
    return allowed


def _law(table: Any, shape: tuple[int, ...], allowed: Array) -> Array:
    law = np.zeros(shape)
    for index, entry in _entries("law", table, shape, allowed):
        if not -_TOLERANCE <= (number := _number(entry)) <= 1 + _TOLERANCE:
            raise InputError(f"{_cell('law', index)} is {entry!r}, but should be a probability from 0 to 1.")
        law[index] = max(number, 0)
    totals = law.sum(2)
    is_blank = ~allowed & (totals == 0)
    for row in np.argwhere((abs(totals - 1) > _TOLERANCE) & ~is_blank).tolist():
        raise InputError(
            f"{_cell('law', row)} sums to {totals[*row]:.7g}, not 1. Correct the outputs' probabilities for "
            f"state {row[0]} and input {row[1]}; fractions such as 1/3 are exact."
        )
    return law / np.where(is_blank, 1, totals)[..., None]


def _next_state(table: Any, law: Array, allowed: Array) -> Array:
    next_state = np.zeros(law.shape, np.int64)
    for index, entry in _entries("next_state", table, law.shape, allowed):
        if entry is None and law[index] == 0:
            continue
        if (number := _number(entry)) not in range(len(law)):
            raise InputError(
                f"{_cell('next_state', index)} is {entry!r}, but should be a state from 0 to {len(law) - 1}."
            )
        next_state[index] = number
    return next_state


def _entries(
    name: str, table: Any, shape: tuple[int, ...], allowed: Array | None = None, index: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], Any]]:
    if table is None and allowed is not None and len(index) >= 2 and not allowed[index[:2]]:
        return
    if len(index) == len(shape):
        yield index, table
        return
    size, is_list = shape[len(index)], isinstance(table, list | tuple | np.ndarray)
    if not is_list or len(table) != size:
        found = f"has {len(table)}" if is_list else f"is {table!r}"
        raise InputError(
            f"{_cell(name, index)} should list {size} entries, one for each {_AXES[len(index)]}, "
            f"but {found:.60}."
        )
    for position, inner in enumerate(table):
        yield from _entries(name, inner, shape, allowed, (*index, position))


def _number(entry: Any, flags: bool = False) -> float:
    """Reads a number or a fraction, with or without quotes. Anything else gives NaN."""
    if isinstance(entry, bool | np.bool_):
        return float(entry) if flags else math.nan
    above, slash, below = str(entry).partition("/")
    try:
        return float(above) / float(below) if slash else float(above)
    except (ValueError, ZeroDivisionError):
        return math.nan


def _cell(name: str, index: Any) -> str:
    return name + "".join(f"[{position}]" for position in index)
