"""The learner's share of the machine: its device, its threads and the form of its step."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator

from distrl.algorithms import ALGORITHMS
from distrl.config.schema import Config
from distrl.core.cores import usable_cores
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.core.ranks import Ranks
from distrl.learner.distributed.rank_info import RankInfo

_MOST_THREADS, _MOST_CONVOLVING_THREADS = 4, 16


def load_torch(config: Config, has_local_actors: bool) -> None:
    """Which is slow, and settles how its threads wait."""
    with _sleeping_threads() if config.network.convolves and has_local_actors else contextlib.nullcontext():
        importlib.import_module("distrl.compute.device")


def own_device(config: Config, place: RankInfo, has_local_actors: bool) -> str:
    """The ranks of a host take one GPU each."""
    load_torch(config, has_local_actors)
    from distrl.compute.device import choose_device

    device = choose_device("cpu" if config.deterministic and config.device == "auto" else config.device)
    if place.size > 1 and (device == "mps" or (device.startswith("cuda:") and place.local_size > 1)):
        raise InputError(f"Learner ranks cannot share device={device}. Set device to auto, cuda or cpu.")
    if place.size > 1 and device == "cuda":
        try:
            return choose_device(f"cuda:{place.local_rank}")
        except InputError:
            raise InputError(
                f"Local rank {place.local_rank} has no GPU of its own. Start one rank for each GPU, or set "
                "device=cpu."
            ) from None
    return device


@contextlib.contextmanager
def taking_hardware(
    config: Config,
    local_actors: int,
    is_recalled: Callable[[], bool],
    place: RankInfo,
    ranks: Ranks,
) -> Iterator[Hardware]:
    device = own_device(config, place, local_actors > 0)
    from distrl.compute.device import computing_on

    cores = max(usable_cores() // place.local_size, 1)
    if config.network.convolves and device == "cpu":  # actors wait for the update
        threads = min(cores, _MOST_CONVOLVING_THREADS)
    elif ALGORITHMS[config.algorithm].is_learner_bound:
        threads = min(cores, _MOST_THREADS)
    else:
        threads = min(max(cores - local_actors, 1), _MOST_THREADS)
    mode = config.compile
    if mode == "auto" and config.deterministic:
        mode = "traced"  # native kernels round differently, and the moment they take over depends on timing
    elif mode == "auto" and place.size > 1 and device != "cpu":
        mode = "eager"  # NCCL's timeout does not watch a sum that a CUDA graph replays
    elif mode == "auto" and config.network.convolves:
        mode = "traced"  # convolutions are library calls in either form, and a build measured no faster
    with computing_on(device, config.learner_threads or (1 if config.deterministic else threads)):
        yield Hardware(device, mode, config.precision, is_recalled, ranks, place.local_size)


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
