"""Choosing the learner's device, and setting up its process for speed."""

import contextlib
from collections.abc import Iterator

import torch

from distrl.core.allocator import keep_freed_memory
from distrl.core.errors import InputError, RunError
from distrl.core.interfaces import Precision
from distrl.core.processor import cpuinfo_line


def choose_device(name: str, key: str = "device") -> str:
    """`auto` never picks `mps`, which has no graph form here and pays for every small kernel."""
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"{key} is '{name}', but torch {torch.__version__} finds {torch.cuda.device_count()} CUDA "
            f"devices here. Use {key}=auto, or install a CUDA build of torch on a machine with a GPU."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError(f"{key} is 'mps', but torch finds no Apple GPU here. Use {key}=auto.")
    return name


def convolution_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` takes bfloat16 where the hardware has instructions for it; emulated, it is far slower."""
    if precision == "auto" and device.type == "cuda":
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    elif precision == "auto":
        precision = (
            "bfloat16" if device.type == "cpu" and "avx512_bf16" in cpuinfo_line("flags") else "float32"
        )
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


@contextlib.contextmanager
def computing_on(device: str, threads: int) -> Iterator[None]:
    keep_freed_memory()
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.cuda.device(device) if device.startswith("cuda") else contextlib.nullcontext():
            yield
    except torch.OutOfMemoryError:
        raise RunError(f"{device} is out of memory. Use a smaller batch, minibatch or network.") from None
    finally:
        torch.set_num_threads(threads_before)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Leaves torch's generators as they were, for the program that the learner runs in."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield
