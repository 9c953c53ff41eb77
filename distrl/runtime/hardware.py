"""The learner's share of the machine: its device, its threads and the form of its step."""

import contextlib
import os
from collections.abc import Callable, Iterator

from distrl.algorithms import ALGORITHMS
from distrl.core.cores import usable_cores
from distrl.core.interfaces import Hardware
from distrl.networks.settings import IMAGE_ENCODERS
from distrl.runtime.config.schema import Config

_MOST_THREADS, _MOST_CONVOLVING_THREADS = 4, 16


@contextlib.contextmanager
def taking_hardware(config: Config, local_actors: int, is_recalled: Callable[[], bool]) -> Iterator[Hardware]:
    cores, convolves = usable_cores(), config.network.encoder in IMAGE_ENCODERS
    with _sleeping_threads() if convolves and local_actors else contextlib.nullcontext():
        from distrl.compute.device import choose_device, computing_on  # imports torch, which is slow

    device = choose_device("cpu" if config.deterministic and config.device == "auto" else config.device)
    if convolves and device == "cpu":  # the update is most of the work, and actors wait for it
        threads = min(cores, _MOST_CONVOLVING_THREADS)
    elif ALGORITHMS[config.algorithm].is_learner_bound:
        threads = min(cores, _MOST_THREADS)
    else:
        threads = min(max(cores - local_actors, 1), _MOST_THREADS)
    # Native kernels round differently, and the moment they take over depends on timing.
    mode = "traced" if config.deterministic and config.compile == "auto" else config.compile
    with computing_on(device, config.learner_threads or (1 if config.deterministic else threads)):
        yield Hardware(device, mode, config.precision, is_recalled)


@contextlib.contextmanager
def _sleeping_threads() -> Iterator[None]:
    """OpenMP reads this when torch is first imported. Its idle threads would spin on the actors' cores."""
    is_set = "OMP_WAIT_POLICY" in os.environ
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        yield
    finally:
        if not is_set:
            del os.environ["OMP_WAIT_POLICY"]
