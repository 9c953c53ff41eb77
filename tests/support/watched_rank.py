"""`python -m distrl`, which also prints the gloo threads that are left as Python exits."""

import atexit
import contextlib
import os
from pathlib import Path


def gloo_threads(pid):
    names = []
    for path in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has just ended
            names.append(path.read_text().strip())
    return [name for name in names if "gloo" in name]


if __name__ == "__main__":
    from distrl.cli.main import main

    atexit.register(lambda: print("Threads left:", gloo_threads(os.getpid())))
    main()
