"""The learner's share of the machine: its device, its threads and the form of its step."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator

from distrl.algorithms import ALGORITHMS
from distrl.compute.cpu.build import kernel_build
from distrl.config.schema import Config
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.core.machine import usable_cores
from distrl.core.ranks import Ranks
from distrl.learner.distributed.rank_info import RankInfo
from distrl.networks.shapes import dense_weights

_MOST_THREADS, _MOST_CONVOLVING_THREADS = 4, 16
_USUAL_ROWS = 256  # of a gradient step, for an algorithm from outside whose settings do not say
# Multiplications in one forward pass between hidden layers: 256 rows through 256x256. A CPU takes over a
# millisecond for such a step, and a graph of 150 to 300 small kernels should take less.
_GPU_PRODUCTS = 2**24


def load_torch(config: Config, has_local_actors: bool) -> None:
    """Which is slow, and settles how its threads wait. On a new machine, the kernels build meanwhile."""
    is_auto_native = config.compile == "auto" and not config.deterministic
    if config.device in ("auto", "cpu") and (config.compile == "native" or is_auto_native):
        kernel_build().start()
    with _sleeping_threads() if config.network.convolves and has_local_actors else contextlib.nullcontext():
        importlib.import_module("distrl.compute.device")


def gpu_pays(config: Config) -> bool:
    """Whether a gradient step has so much arithmetic that launching its kernels on a GPU takes less time."""
    settings = config.algorithm_settings
    rows = getattr(settings, "minibatch_size", None) or getattr(settings, "batch_size", None) or _USUAL_ROWS
    return config.network.encoder != "none" or rows * dense_weights(config.network, {}, 0) >= _GPU_PRODUCTS


def own_device(config: Config, place: RankInfo, has_local_actors: bool) -> str:
    """The ranks of a host take one GPU each."""
    load_torch(config, has_local_actors)
    from distrl.compute.device import choose_device

    is_better_on_cpu = config.deterministic or (place.size == 1 and not gpu_pays(config))
    if config.device == "auto" and is_better_on_cpu:
        return "cpu"
    device = choose_device(config.device)
    if config.device == "auto" and place.size > 1:
        device = device.partition(":")[0]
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
    should_stop: Callable[[], bool],
    place: RankInfo,
    ranks: Ranks,
) -> Iterator[Hardware]:
    device = own_device(config, place, local_actors > 0)
    from distrl.compute.device import computing_on

    cores = max(usable_cores() // place.local_size, 1)
    if config.network.convolves and device == "cpu":  # actors wait for the update
        threads = min(cores, _MOST_CONVOLVING_THREADS)
    elif device != "cpu":  # the host only launches kernels, and the cores are the simulators'
        threads = 1
    elif ALGORITHMS[config.algorithm].is_learner_bound:
        threads = min(cores, _MOST_THREADS)
    else:
        threads = min(max(cores - local_actors, 1), _MOST_THREADS)
    mode = config.compile
    if place.size > 1 and device != "cpu":
        mode = "eager"  # a rank waits for each sum, so that it notices a lost one; a CUDA graph cannot wait
    elif mode == "auto" and config.deterministic:
        mode = "traced"  # fused kernels round differently, and the moment they take over depends on timing
    threads = config.learner_threads or (1 if config.deterministic else threads)
    with computing_on(device, threads, config.precision):
        yield Hardware(device, mode, config.precision, should_stop, ranks, place.local_size)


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
