"""Chooses the learner's device, its number of threads, and how its gradient step is compiled."""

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
from distrl.envs.batched import BatchedSimulator
from distrl.learner.distributed.rank_info import RankInfo
from distrl.networks.shapes import dense_weights

_MAX_THREADS, _MAX_CONVOLUTION_THREADS = 4, 16
_USUAL_ROWS = 256  # of a gradient step, for an algorithm from outside whose settings do not say
# Multiplications in one forward pass between hidden layers: 256 rows through 256x256. A CPU takes over a
# millisecond for such a step, and a graph of 150 to 300 small kernels should take less.
_GPU_PRODUCTS = 2**24


def load_torch(config: Config, has_local_actors: bool) -> None:
    """Imports torch, which fixes how its threads wait. On a new machine, the kernels build meanwhile."""
    is_auto_native = config.compile == "auto" and not config.deterministic
    if config.device in ("auto", "cpu") and (config.compile == "native" or is_auto_native):
        kernel_build().start()
    with _sleeping_threads() if config.network.convolves and has_local_actors else contextlib.nullcontext():
        importlib.import_module("distrl.compute.device")


def is_gpu_faster(config: Config) -> bool:
    """Whether a gradient step has so much arithmetic that launching its kernels on a GPU takes less time."""
    settings = config.algorithm_settings
    rows = getattr(settings, "minibatch_size", None) or getattr(settings, "batch_size", None) or _USUAL_ROWS
    return config.network.encoder != "none" or rows * dense_weights(config.network, {}, 0) >= _GPU_PRODUCTS


def on_simulators_device(config: Config, simulator: BatchedSimulator | None) -> Config:
    """With `device=auto`, a learner joins a simulator that is on a GPU, however small its network is."""
    if config.device != "auto" or not (simulator and simulator.device and simulator.device.type == "cuda"):
        return config
    is_single = config.actors == 1  # each of several ranks takes the GPU of its number, as its simulator has
    return config.model_copy(update={"device": str(simulator.device) if is_single else "cuda"})


def choose_rank_device(config: Config, rank_info: RankInfo, has_local_actors: bool) -> str:
    """This rank's device. The ranks of a host take one GPU each."""
    load_torch(config, has_local_actors)
    from distrl.compute.device import choose_device

    is_better_on_cpu = config.deterministic or (rank_info.size == 1 and not is_gpu_faster(config))
    if config.device == "auto" and is_better_on_cpu:
        return "cpu"
    device = choose_device(config.device)
    if config.device == "auto" and rank_info.size > 1:
        device = device.partition(":")[0]
    if rank_info.size > 1 and (device == "mps" or (device.startswith("cuda:") and rank_info.local_size > 1)):
        raise InputError(f"Learner ranks cannot share device={device}. Set device to auto, cuda or cpu.")
    if rank_info.size > 1 and device == "cuda":
        try:
            return choose_device(f"cuda:{rank_info.local_rank}")
        except InputError:
            raise InputError(
                f"Local rank {rank_info.local_rank} has no GPU of its own. Start one rank for each GPU, or "
                "set device=cpu."
            ) from None
    return device


def default_threads(config: Config, device: str, cores: int, local_actors: int) -> int:
    if device != "cpu":  # the host only launches kernels, and the cores are the simulators'
        return 1
    is_learner_bound = ALGORITHMS[config.algorithm].is_learner_bound
    free_cores = max(cores - local_actors, 1)
    # A replay's batch of small grids takes less time than waking a thread on an actor's core.
    if is_learner_bound and config.network.encoder == "grid":
        return min(free_cores, _MAX_THREADS)
    if config.network.convolves:  # actors wait for the update
        return min(cores, _MAX_CONVOLUTION_THREADS)
    return min(cores if is_learner_bound else free_cores, _MAX_THREADS)


@contextlib.contextmanager
def using_hardware(
    config: Config,
    local_actors: int,
    should_stop: Callable[[], bool],
    rank_info: RankInfo,
    ranks: Ranks,
) -> Iterator[Hardware]:
    device = choose_rank_device(config, rank_info, local_actors > 0)
    from distrl.compute.device import computing_on

    threads = default_threads(config, device, max(usable_cores() // rank_info.local_size, 1), local_actors)
    mode = config.compile
    if rank_info.size > 1 and device != "cpu":
        mode = "eager"  # a rank waits for each sum, so that it notices a lost one; a CUDA graph cannot wait
    elif mode == "auto" and config.deterministic:
        mode = "traced"  # fused kernels round differently, and the moment they take over depends on timing
    threads = config.learner_threads or (1 if config.deterministic else threads)
    with computing_on(device, threads, config.precision):
        yield Hardware(device, mode, config.precision, should_stop, ranks, rank_info.local_size)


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
