"""How much memory this process takes."""

import mmap


def resident_bytes() -> int | None:
    """None where the system does not say, which is everywhere but on Linux."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as figures:
            return int(figures.read(200).split()[1]) * mmap.PAGESIZE
    except OSError:
        return None
