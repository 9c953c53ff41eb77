"""What Linux says of this machine's processor."""


def cpuinfo_line(*names: str) -> str:
    """The first line that starts with one of `names`. Empty if there is none, as on other systems."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if line.startswith(names)), "")
    except OSError:
        return ""


def is_amd() -> bool:
    return cpuinfo_line("vendor_id").endswith("AMD\n")
