"""Learner ranks joined by torch.distributed: gloo for arrays, and for tensors NCCL if they are on a GPU."""

import contextlib
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, distributed

from distrl.compute.rank_network import RankNetwork, interface_with
from distrl.compute.torch_internals import can_use_internals, gloo_on_address
from distrl.core.errors import DistrlError, InputError, RunError
from distrl.core.machine import usable_memory
from distrl.core.printing import printable
from distrl.core.ranks import RankLost, Ranks
from distrl.core.specs import Arrays

log = logging.getLogger(__name__)
_c10d: Any = distributed  # its stubs lack the links' options

_CONNECT_TIMEOUT = timedelta(minutes=10)  # ranks may be placed, and their images pulled, at different times
_REPORT_TIMEOUT = timedelta(seconds=10)
_MAX_POLLED = 4
_MAX_ERROR_BYTES = 4000  # of another rank's error
_ASSUMED_MEMORY = 64 << 30  # where the system does not say


class DistributedRanks(Ranks):
    """Arrays and tensors use separate links, so that a failing rank can close one and report on the other.

    A link's threads end only with the last reference to it, and one that frees a tensor while Python exits
    aborts the process. So a link is never a variable or an argument, which a traceback would keep.

    The links are made without torch's default group, whose gloo listens wherever the host's name leads.
    """

    def __init__(self, device: str, timeout_seconds: float, insecure: bool = False) -> None:
        """Waits for the others, which it finds by the variables that torchrun sets."""
        self._timeout = timedelta(seconds=timeout_seconds)
        self._lost: RankLost | None = None
        self._is_explained = False
        self._arrays: Any = None
        self._tensors: Any = None
        self._max_bytes = (usable_memory() or _ASSUMED_MEMORY) // 2  # what is received is copied
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        network, is_gpu = RankNetwork(os.environ), torch.device(device).type == "cuda"
        if not insecure:
            network.require_loopback(is_gpu)
        log.info("Rank %d of %d is waiting for the others.", self.rank, self.size)
        # torch logs its last collectives. Those small records would lie between a step's large freed
        # blocks, and make the heap grow by tens of MiB with each update.
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
        if is_gpu:
            torch.cuda.set_device(device)
            # Otherwise `wait` returns at once, and on an error another thread aborts the process.
            os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        try:
            self._connect(network, is_gpu, insecure)
        except BaseException:
            self.close()
            raise
        self._summation = _OrderedSum(self._sum_in_place, torch.device(device))

    def gather_ints(self, *numbers: int) -> list[list[int]]:
        return [row[: len(numbers)] for row in self._exchange(numbers=numbers)[0]]

    def gather(self, arrays: Arrays) -> list[Arrays]:
        received = self._exchange(_packed(arrays))[1]
        return [_loaded(data, rank) if data else {} for rank, data in enumerate(received)]

    def exchange(self, sent: Mapping[int, Arrays]) -> dict[int, Arrays]:
        parts = [b"" if rank == self.rank else _packed(sent.get(rank, {})) for rank in range(self.size)]
        lengths, received = list(map(len, parts)), {}
        if any(
            announced := self._exchange(np.array(lengths, np.int64).tobytes() if any(lengths) else b"")[1]
        ):
            own = slice(8 * self.rank, 8 * self.rank + 8)
            coming = [int.from_bytes(one[own], sys.byteorder, signed=True) for one in announced]
            self._require_within_limits(coming)
            inbox, outbox = np.empty(sum(coming), np.uint8), np.frombuffer(bytearray().join(parts), np.uint8)
            options = _c10d.AllToAllOptions()
            options.timeout = self._timeout
            with self._detecting_lost_rank():
                self._arrays.alltoall_base(
                    *map(torch.from_numpy, (inbox, outbox)), coming, lengths, options
                ).wait()
            pieces = enumerate(np.split(inbox, np.cumsum(coming)[:-1]))
            received = {rank: _loaded(piece.tobytes(), rank) for rank, piece in pieces if len(piece)}
        if self.rank in sent:
            received[self.rank] = sent[self.rank]
        return dict(sorted(received.items()))

    def sum(self, tensor: Tensor, weight: float = 1.0) -> Tensor:
        return self._summation(tensor, weight)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            carried = tensor.detach().contiguous()
            with self._detecting_lost_rank():
                self._tensors.broadcast(carried, 0).wait()
            tensor.detach().copy_(carried)

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._tensors is None:  # explained further in
                raise
            self._tensors.abort()  # wakes the ranks that wait in a sum
            self._tensors = None
            if self._lost is None:
                self._send_error_report(error)
                raise
            if not self._is_explained:
                self._receive_error_report()
            raise self._lost from None  # not `error`: compiled steps wrap what an operation raises

    def close(self) -> None:
        if self._tensors is not None:
            self._tensors.shutdown()
        self._arrays = self._tensors = None

    def _connect(self, network: RankNetwork, is_gpu: bool, insecure: bool) -> None:
        try:
            store, address = _open_store(network, self.rank)
            store = _with_new_prefix(store, self.rank, self.size)
            self._arrays = self._gloo(_c10d.PrefixStore("arrays", store), network, address, _CONNECT_TIMEOUT)
            store = _c10d.PrefixStore("tensors", store)
            if len({gpu for (gpu,) in self.gather_ints(is_gpu)}) > 1:
                raise InputError("Some learner ranks have a GPU and some have none. Set device=cpu for all.")
            if is_gpu:
                os.environ.update(network.nccl_variables(address, insecure))
                self._tensors = _c10d.ProcessGroupNCCL(store, self.rank, self.size, self._timeout)
            else:
                self._tensors = self._gloo(store, network, address, self._timeout)
        except (OSError, RuntimeError, ValueError) as error:
            raise RunError(
                f"The learner ranks could not connect ({_cause(error)}). Start all of them, with the same "
                "MASTER_ADDR and MASTER_PORT. If a host has several networks, set GLOO_SOCKET_IFNAME."
            ) from None

    def _gloo(self, store: Any, network: RankNetwork, address: str, timeout: timedelta) -> Any:
        """On the interfaces that the user named, or else on `address`."""
        if network.gloo_interfaces:
            return _c10d.ProcessGroupGloo(store, self.rank, self.size, timeout)
        if can_use_internals():
            return gloo_on_address(store, self.rank, self.size, timeout, address)
        os.environ["GLOO_SOCKET_IFNAME"] = interface_with(address)
        try:
            return _c10d.ProcessGroupGloo(store, self.rank, self.size, timeout)
        finally:
            del os.environ["GLOO_SOCKET_IFNAME"]

    def _exchange(
        self, data: bytes = b"", numbers: Sequence[int] = (), status: int = 0, wait: timedelta | None = None
    ) -> tuple[list[list[int]], list[bytes]]:
        """Every exchange starts with the same header, so an error report (`status`) can answer any other."""
        summing, sending = _c10d.AllreduceOptions(), _c10d.BroadcastOptions()
        summing.timeout = sending.timeout = wait or self._timeout
        headers = np.zeros((self.size, 2 + _MAX_POLLED), np.int64)
        headers[self.rank, : 2 + len(numbers)] = len(data), status, *numbers
        with self._detecting_lost_rank():
            self._arrays.allreduce([torch.from_numpy(headers)], summing).wait()
            self._require_within_limits(headers[:, 0].tolist())
            buffers = [np.empty(length, np.uint8) for length in headers[:, 0]]
            buffers[self.rank][:] = np.frombuffer(data, np.uint8)
            for rank in np.flatnonzero(headers[:, 0]).tolist():
                sending.rootRank = rank
                self._arrays.broadcast([torch.from_numpy(buffers[rank])], sending).wait()
        for rank in np.flatnonzero(headers[:, 1]).tolist():
            lines = buffers[rank][:_MAX_ERROR_BYTES].tobytes().decode(errors="replace").splitlines()
            self._lost = RankLost(f"Rank {rank} stopped: " + "\n".join(map(printable, lines)))
            self._lost.exit_status, self._is_explained = int(headers[rank, 1].clip(1, 255)), True
            raise self._lost
        return headers[:, 2:].tolist(), [buffer.tobytes() for buffer in buffers]

    def _require_within_limits(self, lengths: list[int]) -> None:
        if min(lengths) < 0 or sum(lengths) > self._max_bytes:
            rank = max(range(self.size), key=lambda one: abs(lengths[one]))
            self._is_explained = True
            self._lost = RankLost(
                f"Rank {rank} offers {lengths[rank]:,} bytes, but rank {self.rank} takes at most "
                f"{self._max_bytes:,} from all ranks at once, half of its memory. Give it more memory, or "
                "make the batch or the network smaller."
            )
            raise self._lost

    def _sum_in_place(self, tensor: Tensor) -> None:
        with self._detecting_lost_rank():
            self._tensors.allreduce(tensor).wait()

    @contextlib.contextmanager
    def _detecting_lost_rank(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            what = "has ended or cannot be reached"
            if re.search("tim(ed|ing) out", str(error), re.IGNORECASE):  # gloo's words, and NCCL's
                self._is_explained = True
                what = f"has not answered for {self._timeout.total_seconds():g} s (stall_seconds)"
            self._lost = self._lost or RankLost(
                f"Rank {self.rank} lost another learner rank, which {what}: {_cause(error)}. Start all ranks "
                "again to resume from the last checkpoint."
            )
            raise self._lost from None

    def _send_error_report(self, error: Exception) -> None:
        status, text = 1, f"{type(error).__name__}: {error}"
        if isinstance(error, DistrlError):
            status, text = error.exit_status, str(error)
        with contextlib.suppress(RankLost):
            self._exchange(text.encode(errors="replace"), (), status, min(_REPORT_TIMEOUT, self._timeout))

    def _receive_error_report(self) -> None:
        with contextlib.suppress(RankLost):
            self._exchange(wait=min(_REPORT_TIMEOUT, self._timeout))


def _open_store(network: RankNetwork, rank: int) -> tuple[Any, str]:
    """The store, and the address for this rank's links."""
    if network.store_file:
        store = _c10d.FileStore(str(network.store_file))
        store.set_timeout(_CONNECT_TIMEOUT)
        return store, network.host
    deadline, serving = time.monotonic() + _CONNECT_TIMEOUT.total_seconds(), {}
    if rank or network.is_launchers_store:
        there, here = network.find_store(deadline)
    else:
        listener = network.listen(deadline)
        there = here = listener.getsockname()[0]
        serving = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    has_libuv = sys.platform != "win32"
    store = _c10d.TCPStore(there, network.port, timeout=_CONNECT_TIMEOUT, use_libuv=has_libuv, **serving)
    return store, here


def _with_new_prefix(store: Any, rank: int, size: int) -> Any:
    """torchrun keeps its store when it restarts the ranks, and gloo would connect to the old addresses.

    So rank 0 draws a random prefix, and stores it under a random name that each other rank has just sent.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + _CONNECT_TIMEOUT.total_seconds()
    if rank:
        store.set(f"distrl/asking/{rank}", name)
        name = store.get(f"distrl/answer/{name}").decode()
    prefixed = _c10d.PrefixStore(f"distrl/{name}", store)
    prefixed.add("present", 1)
    while not rank and prefixed.add("present", 0) < size:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{prefixed.add('present', 0)} of {size} came in time")
        for key in (f"distrl/asking/{other}" for other in range(1, size)):
            if store.check([key]):
                store.set(f"distrl/answer/{store.get(key).decode()}", name)
        time.sleep(0.05)
    return prefixed


def _packed(arrays: Arrays) -> bytes:
    whole = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    return safetensors.numpy.save(whole) if whole else b""


def _loaded(data: bytes, rank: int) -> Arrays:
    try:
        return dict(sorted(safetensors.numpy.load(data).items()))
    except (safetensors.SafetensorError, KeyError):  # the second for a type that numpy lacks
        raise RunError(f"Rank {rank} sent something other than arrays. Start all ranks alike.") from None


def _cause(error: Exception) -> str:
    """The first sentence, without the place in torch's source."""
    return re.sub(r"^\[.*?\] *", "", str(error)).split("\n")[0].split(". ")[0].rstrip(".")


# A sum over the ranks is an operation of torch, so that every form of a step can hold it.
# An operation takes only tensors, so it finds the process's group here.
_sum_in_place: list[Callable[[Tensor], None]] = []


def _summed(tensor: Tensor) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    _sum_in_place[0](result)
    return result


_library: Any = torch.library.Library("distrl", "FRAGMENT")
_library.define("sum_over_ranks(Tensor tensor) -> Tensor")
_library.impl("sum_over_ranks", _summed, "CompositeExplicitAutograd")
_library.impl("sum_over_ranks", lambda tensor: tensor.new_empty(tensor.shape), "Meta")


class _OrderedSum:
    """Each sum includes a zero from the result of the one before.

    A compiler can then neither reorder nor drop one, so ranks whose steps are in different forms still make
    the same sums in the same order.
    """

    def __init__(self, sum_in_place: Callable[[Tensor], None], device: torch.device) -> None:
        _sum_in_place[:] = [sum_in_place]
        self._token = torch.zeros(1, device=device)

    def __call__(self, tensor: Tensor, weight: float) -> Tensor:
        result: Tensor = _DifferentiableSum.apply(tensor, weight, self._token)
        return result


class _DifferentiableSum(torch.autograd.Function):
    """The ranks' gradients will be summed with the same weights, so each rank carries its gradient divided
    by its weight. In those units, the backward pass is the forward pass again.
    """

    @staticmethod
    def forward(context: Any, tensor: Tensor, weight: float, token: Tensor) -> Tensor:
        context.weight, context.token = weight, token
        return _ordered_sum(tensor * weight, token)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _ordered_sum(gradients[0] * context.weight, context.token), None, None


def _ordered_sum(tensor: Tensor, token: Tensor) -> Tensor:
    summed: Tensor = torch.ops.distrl.sum_over_ranks(torch.cat([tensor.reshape(-1), token]))
    token.copy_(summed[-1:])
    return summed[:-1].view(tensor.shape)
