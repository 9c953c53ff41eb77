"""Guards for reading files that others wrote: limits on their size, and safe quoting of errors."""

import functools

from distrl.core.errors import InputError
from distrl.core.machine import usable_memory
from distrl.core.printing import printable
from distrl.datasets.episodes import MAX_BYTES, MAX_STEPS

_MAX_EXPANSION = 20_000
_HARMLESS_BYTES = 64 << 20


def require_within_limits(steps: int, size: int) -> None:
    """`size` is in bytes."""
    if steps > MAX_STEPS or size > MAX_BYTES:
        raise InputError(
            f"it is over the limit of {MAX_STEPS:,} steps or {MAX_BYTES >> 30} GiB of arrays. Use fewer "
            "episodes."
        )
    if size > (available := _available_bytes()):
        raise InputError(
            f"it is over the limit of {available / 2**30:.1f} GiB of arrays, half of the memory here. Use "
            "fewer episodes."
        )


def require_plausible(size: int, stored: int) -> None:
    """Refuses a decompression bomb: `stored` bytes of a file that claim to expand to `size` bytes."""
    if size > _MAX_EXPANSION * stored + _HARMLESS_BYTES:
        raise InputError(
            f"{stored:,} of its bytes would expand to {size:,}, which is over {_MAX_EXPANSION:,} times as "
            "many. If that is right, save it without compression or dictionary encoding."
        )


def first_line(error: object) -> str:
    """The start of a library's message, made safe to print, since it may quote the file."""
    return printable(str(error).partition("\n")[0][:200])


@functools.cache
def _available_bytes() -> int:
    """Half of the memory, since arrays are held twice while their parts are concatenated."""
    return (usable_memory() or 2 * MAX_BYTES) // 2
