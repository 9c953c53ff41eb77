"""Side trips that leave an environment's random numbers as they were."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def draws_undone(env: Any = None) -> Iterator[None]:
    """Those from Python's and NumPy's global generators, and from the `np_random` of `env`."""
    own = getattr(getattr(getattr(env, "unwrapped", None), "_np_random", None), "bit_generator", None)
    python_state, numpy_state, own_state = random.getstate(), np.random.get_state(), own and own.state
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if own:
            own.state = own_state
