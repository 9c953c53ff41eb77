"""What every reader of outside data asks of episodes: that they fit in memory, and that some are left."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from distrl.core.errors import InputError
from distrl.core.machine import usable_memory
from distrl.core.printing import printable
from distrl.datasets.episodes import MAX_BYTES, MAX_STEPS

log = logging.getLogger(__name__)

_MOST_NAMES = 10
_MOST_EXPANSION, _HARMLESS_BYTES = 20_000, 64 << 20


def listed(ids: Sequence[Any]) -> str:
    names = ", ".join(repr(str(one)[:60]) for one in ids[:_MOST_NAMES])
    more = f" and {len(ids) - _MOST_NAMES:,} more" if len(ids) > _MOST_NAMES else ""
    return f"episode{'s' * (len(ids) > 1)} {names}{more}"


def report_skipped(source: str, unfinished: Sequence[Any], total: int) -> None:
    """Returns only if the caller may go on without those episodes."""
    if not unfinished:
        return
    problem = f"{source}: the last step is neither terminated nor truncated in {listed(unfinished)}"
    if len(unfinished) == total:
        raise InputError(f"{problem}, so --skip-unfinished would leave nothing. Do without it.")
    log.warning(
        "%s. Left out: %s of %s episodes. That favours short ones; without --skip-unfinished all count.",
        *(problem, f"{len(unfinished):,}", f"{total:,}"),
    )


def require_within_limits(steps: int, size: int) -> None:
    """`size` is in bytes."""
    if steps > MAX_STEPS or size > MAX_BYTES:
        raise InputError(
            f"it is over the limit of {MAX_STEPS:,} steps or {MAX_BYTES >> 30} GiB of arrays. Use fewer "
            "episodes."
        )
    if size > (room := _room()):
        raise InputError(
            f"it is over the limit of {room / 2**30:.1f} GiB of arrays, half of the memory here. Use "
            "fewer episodes."
        )


def require_plausible(size: int, stored: int) -> None:
    """Before `stored` bytes of a file are expanded to the `size` that it claims for them."""
    if size > _MOST_EXPANSION * stored + _HARMLESS_BYTES:
        raise InputError(
            f"{stored:,} of its bytes would expand to {size:,}, which is over {_MOST_EXPANSION:,} times as "
            "many. If that is right, save it without compression or dictionary encoding."
        )


def first_line(error: object) -> str:
    """Of a library's message, which may quote the file."""
    return printable(str(error).partition("\n")[0][:200])


@functools.cache
def _room() -> int:
    """Arrays are held twice while their pieces are joined."""
    return (usable_memory() or 2 * MAX_BYTES) // 2
