"""What every reader of outside data asks of episodes: that they fit in memory, and that some are left."""

import logging
from collections.abc import Sequence
from typing import Any

from distrl.core.errors import InputError
from distrl.offline.episodes import MAX_BYTES, MAX_STEPS

log = logging.getLogger(__name__)

_MOST_NAMES = 10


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
