"""Which of a table's columns hold which of our fields."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from distrl.core.errors import InputError, suggest
from distrl.core.specs import MASK, Array

REQUIRED = ("obs", "action", "reward")
ENDS = ("terminated", "truncated", "done")
OPTIONAL = ("episode_id", *ENDS, "step", "next_obs", "action_prob", MASK)
VECTORS = ("obs", "action", "next_obs", MASK)
OTHER = "other"  # among the fields, the columns that hold none
WATCHED_ROWS = 10_000  # of those
_MOST_NAMES = 40
_NUMBERED = re.compile(r"((?:[\W_]*[0-9]{1,9}(?![0-9]))+)\W*")

Cells = Sequence[Any] | Array  # [row] text, numbers, lists or objects; or [row, value] numbers
Places = dict[str, list[int]]  # by field, its columns' positions in the header


class Chunk(NamedTuple):
    """Some rows of a table, in any format."""

    rows: Array  # [row] as a user would count them
    cells: dict[str, dict[str, Cells]]  # by field, then by the column's name
    share: float  # of the file, read so far
    separator: str = ""  # of the cells, in a CSV file


class Naming:
    """Finds columns whatever their case and punctuation. `columns` maps our names to the user's."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        for field, name in columns.items():
            if field not in REQUIRED + OPTIONAL:
                raise InputError(
                    f"--column {field}={name} should start with one of {', '.join(REQUIRED + OPTIONAL)}, "
                    f"as in --column reward=r.{suggest(field, REQUIRED + OPTIONAL)}"
                )
        self._mapped = columns
        self._names = {
            field: columns.get(field, field).strip()
            for field in REQUIRED + OPTIONAL
            if not (field in OPTIONAL and columns.get(field, "").strip().lower() == "none")
        }

    def is_none(self, field: str) -> bool:
        """Whether the user has said that there is no such column."""
        return field not in self._names

    def score(self, header: Sequence[str]) -> int:
        """How many fields these names seem to hold."""
        stems = {_plain(name).rstrip("0123456789") for name in header}
        wanted = (_plain(name.split(",")[0]) for name in self._names.values())
        return sum(name.rstrip("0123456789") in stems for name in wanted)

    def locate(self, header: Sequence[str]) -> Places:
        """Where the episodes have to be worked out, the `OTHER` columns show whether that is safe."""
        places = self._of_fields(header)
        is_told = {"episode_id", "terminated", "truncated"} <= places.keys()
        counts = Counter(header)
        used = {place for found in places.values() for place in found}
        others = [place for place, name in enumerate(header) if place not in used and counts[name] == 1]
        return places if is_told or self.is_none("episode_id") else places | {OTHER: others}

    def _of_fields(self, header: Sequence[str]) -> Places:
        places = {field: self._find(field, header) for field in self._names}
        named = {place for field in self._mapped for place in places.get(field, ())}
        is_settled = self.is_none("terminated") or (
            places["terminated"] and (self.is_none("truncated") or places["truncated"])
        )
        if "done" not in self._mapped and (is_settled or named.intersection(places.get("done", ()))):
            places.pop("done", None)
        missing = [
            field for field, found in places.items() if not found and field in (*REQUIRED, *self._mapped)
        ]
        if missing:
            names = ", ".join(repr(name[:40]) for name in header[:_MOST_NAMES])
            more = f" and {len(header) - _MOST_NAMES:,} more" if len(header) > _MOST_NAMES else ""
            raise InputError(
                f"there is no column {', '.join(repr(self._names[field]) for field in missing)}. The header "
                f"has {names}{more}. Name yours with --column {missing[0]}=NAME."
            )
        return {field: found for field, found in places.items() if found}

    def _find(self, field: str, header: Sequence[str]) -> list[int]:
        name = self._names[field]
        is_list = "," in name and name not in header
        if is_list and field not in (*VECTORS, "episode_id"):
            raise InputError(f"--column {field}={name} names several columns. Name one.")
        places: list[int] = []
        for part in map(str.strip, name.split(",") if is_list else [name]):
            found = _named(part, header)
            if field in VECTORS and not (found and field in self._mapped):
                numbered = _numbered(field, part, header)
                if found and numbered:
                    raise InputError(
                        f"both {header[found[0]]!r} and {header[numbered[0]]!r} could be the {field}. Name "
                        f"its columns, as in --column {field}={header[found[0]]} or --column {field}=A,B,C."
                    )
                found = found or numbered
            if not found:
                return []
            places += found
        return places


def by_field(
    places: Places, header: Sequence[str], column: Callable[[int], Cells]
) -> dict[str, dict[str, Cells]]:
    return {field: {header[place]: column(place) for place in found} for field, found in places.items()}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def _named(name: str, header: Sequence[str]) -> list[int]:
    found = [place for place, one in enumerate(header) if one.strip() == name]
    found = found or [place for place, one in enumerate(header) if _plain(one) == _plain(name)]
    if len(found) > 1:
        raise InputError(f"columns {found[0] + 1} and {found[1] + 1} are both {name!r}. Rename one.")
    return found


def _numbered(field: str, name: str, header: Sequence[str]) -> list[int]:
    """`obs_0`, `obs_1`, ..., or `obs[0][0]`, `obs[0][1]`, ..., in numeric order."""
    stem = re.compile(r"[\W_]*" + r"[\W_]*".join(map(re.escape, _plain(name))))
    found = []
    for place, one in enumerate(map(str.casefold, header)):
        if (start := stem.match(one)) and (rest := _NUMBERED.fullmatch(one, start.end())):
            found.append(([int(digits) for digits in re.findall("[0-9]+", rest[1])], place))
    found.sort()
    for (before, left), (after, right) in pairwise(found):
        if before == after or (before[:-1] == after[:-1] and after[-1] != before[-1] + 1):
            raise InputError(
                f"the columns of {field} go from {header[left]!r} to {header[right]!r}. Number them one by "
                f"one, or name them in order with --column {field}=A,B,C."
            )
    return [place for _, place in found]
