"""Learner ranks joined by torch.distributed: gloo for arrays, and for tensors NCCL if they are on a GPU."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, distributed
from torch.distributed.rendezvous import rendezvous

from distrl.compute.summation import Summation
from distrl.core.errors import DistrlError, InputError, RunError
from distrl.core.ranks import RankLost, Ranks
from distrl.core.specs import Arrays

_MEETING = timedelta(minutes=10)  # ranks may be placed, and their images pulled, at different times
_FAREWELL = timedelta(seconds=10)
_MOST_POLLED = 4


class Group(Ranks):
    """Arrays and tensors have links of their own, so that a rank can leave one and say why on the other.

    A link's threads end only with the last reference to it, and one that frees a tensor while Python exits
    aborts the process. So a link is never a variable or an argument, which a traceback would keep, and
    torch's default group carries nothing: some of torch's modules keep it for good once imported.
    """

    def __init__(self, device: str, timeout_seconds: float) -> None:
        """Waits for the others, which it finds by the variables that torchrun sets."""
        self._timeout = timedelta(seconds=timeout_seconds)
        self._loss: RankLost | None = None
        self._is_explained = False
        self._arrays: Any = None
        self._tensors: Any = None
        is_gpu = torch.device(device).type == "cuda"
        if is_gpu:
            torch.cuda.set_device(device)
            # Otherwise `wait` returns at once, and on an error another thread aborts the process.
            os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        try:
            self._meet(is_gpu)
        except BaseException:
            self.close()
            raise
        self._summation = Summation(self._sum_in_place, torch.device(device))

    def poll(self, *numbers: int) -> list[list[int]]:
        return [row[: len(numbers)] for row in self._exchange(numbers=numbers)[0]]

    def gather(self, arrays: Arrays) -> list[Arrays]:
        whole = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        received = self._exchange(safetensors.numpy.save(whole) if whole else b"")[1]
        return [dict(sorted(safetensors.numpy.load(data).items())) if data else {} for data in received]

    def sum(self, tensor: Tensor, weight: float = 1.0) -> Tensor:
        return self._summation(tensor, weight)

    def align(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            carried = tensor.detach().contiguous()
            with self._noting_loss():
                self._tensors.broadcast(carried, 0).wait()
            tensor.detach().copy_(carried)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._tensors is None:  # explained further in
                raise
            self._leave_tensors()
            if self._loss is None:
                self._say_farewell(error)
                raise
            if not self._is_explained:
                self._hear_farewell()
            raise self._loss from None  # not `error`: compiled steps wrap what an operation raises

    def close(self) -> None:
        self._arrays = self._tensors = None
        if distributed.is_initialized():
            distributed.destroy_process_group()

    def _meet(self, is_gpu: bool) -> None:
        try:
            store, self.rank, self.size = next(rendezvous("env://", timeout=_MEETING))
            store = _fresh_corner(store, self.rank, self.size)
            distributed.init_process_group("gloo", None, _MEETING, self.size, self.rank, store)
            self._arrays = distributed.new_group(None, _MEETING, "gloo")
            if len({gpu for (gpu,) in self.poll(is_gpu)}) > 1:
                raise InputError("Some learner ranks have a GPU and some have none. Set device=cpu for all.")
            self._tensors = distributed.new_group(None, self._timeout, "nccl" if is_gpu else "gloo")
        except (RuntimeError, ValueError) as error:
            raise RunError(
                f"The learner ranks could not meet ({_cause(error)}). Start all of them, with the same "
                "MASTER_ADDR and MASTER_PORT. If a host has several networks, set GLOO_SOCKET_IFNAME."
            ) from None

    def _exchange(
        self, data: bytes = b"", numbers: Sequence[int] = (), status: int = 0, wait: timedelta | None = None
    ) -> tuple[list[list[int]], list[bytes]]:
        """Every exchange opens alike, so one with a `status` and an error's text can answer any other."""
        heads, wait = np.zeros((self.size, 2 + _MOST_POLLED), np.int64), wait or self._timeout
        heads[self.rank, : 2 + len(numbers)] = len(data), status, *numbers
        with self._noting_loss():
            self._arrays.allreduce(torch.from_numpy(heads), timeout=wait).wait()
            buffers = [np.empty(length, np.uint8) for length in heads[:, 0]]
            buffers[self.rank][:] = np.frombuffer(data, np.uint8)
            for rank in np.flatnonzero(heads[:, 0]).tolist():
                self._arrays.broadcast(torch.from_numpy(buffers[rank]), rank, wait).wait()
        for rank in np.flatnonzero(heads[:, 1]).tolist():
            self._loss = RankLost(f"Rank {rank} stopped: {buffers[rank].tobytes().decode(errors='replace')}")
            self._loss.exit_status, self._is_explained = int(heads[rank, 1]), True
            raise self._loss
        return heads[:, 2:].tolist(), [buffer.tobytes() for buffer in buffers]

    def _sum_in_place(self, tensor: Tensor) -> None:
        with self._noting_loss():
            self._tensors.allreduce(tensor).wait()

    @contextlib.contextmanager
    def _noting_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            what = "has ended or cannot be reached"
            if re.search("tim(ed|ing) out", str(error), re.IGNORECASE):  # gloo's words, and NCCL's
                self._is_explained = True
                what = f"has not answered for {self._timeout.total_seconds():g} s (stall_seconds)"
            self._loss = self._loss or RankLost(
                f"Rank {self.rank} lost another learner rank, which {what}: {_cause(error)}. Start all ranks "
                "again to resume from the last checkpoint."
            )
            raise self._loss from None

    def _leave_tensors(self) -> None:
        """Closing the link wakes the ranks that wait in a sum."""
        self._tensors.abort()
        distributed.destroy_process_group(self._tensors)
        self._tensors = None

    def _say_farewell(self, error: Exception) -> None:
        status, text = 1, f"{type(error).__name__}: {error}"
        if isinstance(error, DistrlError):
            status, text = error.exit_status, str(error)
        with contextlib.suppress(RankLost):
            self._exchange(text.encode(errors="replace"), (), status, min(_FAREWELL, self._timeout))

    def _hear_farewell(self) -> None:
        with contextlib.suppress(RankLost):
            self._exchange(wait=min(_FAREWELL, self._timeout))


def _fresh_corner(store: Any, rank: int, size: int) -> Any:
    """torchrun keeps its store when it restarts the ranks, and gloo would dial the dead ones' addresses.

    So rank 0 makes up a prefix, and leaves it under a name that each of the others has just made up.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + _MEETING.total_seconds()
    if rank:
        store.set(f"distrl/asking/{rank}", name)
        name = store.get(f"distrl/answer/{name}").decode()
    corner = distributed.PrefixStore(f"distrl/{name}", store)  # type: ignore[attr-defined]
    corner.add("present", 1)
    while not rank and corner.add("present", 0) < size:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{corner.add('present', 0)} of {size} came in time")
        for key in (f"distrl/asking/{other}" for other in range(1, size)):
            if store.check([key]):
                store.set(f"distrl/answer/{store.get(key).decode()}", name)
        time.sleep(0.05)
    return corner


def _cause(error: Exception) -> str:
    """The first sentence, without the place in torch's source."""
    return re.sub(r"^\[.*?\] *", "", str(error)).split("\n")[0].split(". ")[0].rstrip(".")
