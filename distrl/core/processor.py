"""What Linux says of this machine's processors."""

import glob
import os


def cpuinfo_line(*names: str) -> str:
    """The first line that starts with one of `names`. Empty if there is none, as on other systems."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if line.startswith(names)), "")
    except OSError:
        return ""


def is_amd() -> bool:
    return cpuinfo_line("vendor_id").endswith("AMD\n")


def has_nvidia_card() -> bool:
    """Whether one is there and not hidden, which does not mean that torch can use it."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and bool(glob.glob("/dev/nvidia[0-9]*"))
