"""Thread counts, which a command sets before it imports numpy or torch."""

import os

from distrl.core.processes import THREAD_VARIABLES


def default_to_one_thread() -> None:
    """More threads gain nothing on acting's small batches, and on a busy machine they wait for each other."""
    for variable in THREAD_VARIABLES:  # read once, when numpy or torch is first imported
        os.environ.setdefault(variable, "1")


def leave_cores_to_torch() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's pool would only compete with torch's
