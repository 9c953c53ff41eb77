"""A ring buffer with one row for each observation, linked into episodes, and checks that it fits."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from distrl.compute.transfer import Uploader
from distrl.core.arrays import select
from distrl.core.errors import InputError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Hardware
from distrl.core.machine import usable_memory
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.rank_batches import AFTER_GAP
from distrl.core.specs import Array, Arrays, ArraySpec

# A row's kind.
LOST = 0  # overwritten, or missing from the disk
STEP = 1  # its action, reward and `next` are filled in
OPEN = 2  # the step from it has not arrived
TRUNCATED, TERMINATED = 3, 4  # an episode's true last observation

# A row's `previous`, where that is not a row.
FIRST, UNKNOWN = -1, -2

LINKS = {"kind": ArraySpec((), "uint8"), "previous": ArraySpec((), "int64"), "next": ArraySpec((), "int64")}

HOST = torch.device("cpu")
_HOST_SHARE = 0.75  # of the machine's memory
_DEVICE_SHARE = 0.5  # of what is free on a GPU


def row_bytes(*groups: Mapping[str, ArraySpec]) -> int:
    return sum(spec.nbytes for group in groups for spec in group.values())


def lazy_zeros(rows: int, spec: ArraySpec, device: torch.device) -> Tensor:
    """On the host, NumPy's zeros take memory only as they are written; torch's take it all at once."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros((rows, *spec.shape), spec.dtype))
    return torch.zeros(rows, *spec.shape, dtype=getattr(torch, spec.dtype), device=device)


class ReplayBuffer:
    """Row numbers grow without end, and row `n` is stored in slot `n % capacity`.

    The host works out a fragment's rows from its flags, so it never reads them back from the device. Columns
    named in `on_host` stay on the host, and a subclass must read and write them.
    """

    def __init__(
        self,
        capacity: int,
        observations: Mapping[str, ArraySpec],
        steps: Mapping[str, ArraySpec],
        device: torch.device,
        on_host: Collection[str] = (),
    ) -> None:
        self.capacity, self.device = capacity, device
        self.first = 0  # earlier rows could not be restored from the disk
        self.holes = np.zeros(0, np.int64)  # later rows that could not be restored
        self.head = 0  # the next row's number
        self.steps = 0  # added so far
        self.row_bytes = row_bytes(observations, steps, LINKS)
        self.tensors = {
            name: lazy_zeros(capacity, spec, HOST if name in on_host else device)
            for name, spec in {**observations, **steps, **LINKS}.items()
        }
        self.observations = {name: self.tensors[name] for name in observations}
        self.upload = Uploader(device)
        self._step_names = list(steps)
        self._open_rows: dict[int, Array] = {}  # by actor, [env]: the row to continue from, or FIRST
        self._streams: dict[int, tuple[int, int]] = {}  # by actor: its environments, its last `head`
        self._cut_streams: list[tuple[int, int]] = []  # the same for those that will not go on

    @property
    def tail(self) -> int:
        """The oldest row's number."""
        return max(self.first, self.head - self.capacity)

    @property
    def size(self) -> int:
        return self.head - self.tail - len(self.holes) + int(self.holes.searchsorted(self.tail))

    @property
    def streams(self) -> int:
        """How many environments may have rows here. Each has at most two incomplete episodes."""
        return sum(envs for envs, head in (*self._streams.values(), *self._cut_streams) if head > self.tail)

    def set_restored_streams(self, streams: int) -> None:
        self._cut_streams = [(streams, self.head)]

    def read(self, name: str, rows: Tensor) -> Tensor:
        """A copy [row, ...] of a column."""
        return self.read_all([name], rows)[name]

    def read_all(self, names: Iterable[str], rows: Tensor) -> dict[str, Tensor]:
        slots = rows % self.capacity
        return {name: self.tensors[name].index_select(0, slots) for name in names}

    def get(self, name: str, rows: Array) -> Array:
        """`read`, with arrays on the host."""
        return self.read(name, self.upload(rows)).cpu().numpy()

    def read_kinds(self, rows: Tensor) -> Tensor:
        return self.read("kind", rows) * (rows >= self.tail)  # LOST is 0

    def write(self, rows: Array, arrays: Arrays) -> None:
        slots = self.upload(rows % self.capacity)
        for name, values in arrays.items():
            self._put(name, slots, self.upload(values))

    def prepare(self, fragment: Fragment) -> Fragment:
        """Begins the upload of what `add` will store. Any thread may call it."""
        return self.upload.prefetch(fragment, self._large_arrays(fragment))

    def add(self, fragment: Fragment) -> Array:
        """Returns the rows that changed. An actor's fragments must come in order, with any gap marked."""
        changed, links = self._link(fragment)
        sent = self.upload.finish(fragment, self._large_arrays(fragment))
        # Steps are small, and their rewards may have changed since `prepare`, so they travel with the links.
        valid = fragment["valid"]
        steps = {f"step/{name}": select(_step_column(fragment, name), valid) for name in self._step_names}
        sent |= self.upload.arrays(links | steps)
        self._put_observations(sent)
        for name in ("kind", "previous"):
            self._put(name, sent["slots"], sent[name])
        for name in (*self._step_names, "kind", "next"):
            self._put(name, sent["step_slots"], sent[f"step/{name}"])
        return changed

    def _link(self, fragment: Fragment) -> tuple[Array, Arrays]:
        """Assigns rows to a fragment. Returns the rows that change, and the slots and links to write."""
        valid, done = fragment["valid"], fragment.done
        (length, envs), goes_on, ends = valid.shape, valid & ~done, int(done.sum())
        left_open = self._open_rows.get(fragment.source, np.full(envs, FIRST))
        if AFTER_GAP in fragment.arrays:
            left_open = np.full(envs, UNKNOWN)
            cut = *self._cut_streams, self._streams.get(fragment.source, (0, 0))
            self._cut_streams = [(count, head) for count, head in cut if head > self.tail]
        survives = left_open >= max(0, self.head + (length + 1) * envs + ends - self.capacity)
        is_new = np.vstack([np.zeros(envs, bool), goes_on])  # [time + 1, env]
        is_new[:-1] |= valid
        is_new[0] &= ~survives
        frames = np.flatnonzero(is_new)
        added = self.head + np.arange(len(frames) + ends)
        self.head += len(added)
        self.steps += fragment.steps

        rows = np.full(is_new.shape, FIRST)
        rows[0, survives], rows[is_new] = left_open[survives], added[: len(frames)]
        before = np.vstack(
            [np.where(left_open == FIRST, FIRST, UNKNOWN), np.where(goes_on, rows[:-1], FIRST)]
        )
        after = rows[1:].copy()
        after[done] = added[len(frames) :]
        self._open_rows[fragment.source] = rows[-1]
        self._streams[fragment.source] = envs, self.head

        kinds = np.full(len(added), OPEN, np.uint8)
        kinds[len(frames) :] = np.where(fragment["terminated"][done], TERMINATED, TRUNCATED)
        links = {
            "frames": frames,  # indices into [(time + 1) * env]; final observations take the next slots
            "slots": added % self.capacity,
            "kind": kinds,
            "previous": np.concatenate([before[is_new], rows[:-1][done]]),
            "step_slots": rows[:-1][valid] % self.capacity,
            "step/kind": np.full(fragment.steps, STEP, np.uint8),
            "step/next": after[valid],
        }
        return np.concatenate([left_open[survives], added]), links

    def _large_arrays(self, fragment: Fragment) -> Arrays:
        return {key: fragment[key] for name in self.observations for key in (name, f"final_{name}")}

    def _put_observations(self, sent: Mapping[str, Tensor]) -> None:
        new, final = sent["slots"].tensor_split([len(sent["frames"])])
        for name in self.observations:
            self._put(name, new, sent[name].flatten(0, 1).index_select(0, sent["frames"]))
            if len(final):
                self._put(name, final, sent[f"final_{name}"])

    def _put(self, name: str, slots: Tensor, values: Tensor) -> None:
        self.tensors[name][slots] = values.to(self.tensors[name].dtype)


def _step_column(fragment: Fragment, name: str) -> Array:
    return fragment.raw_column(name.removeprefix("raw/")) if name.startswith("raw/") else fragment[name]


def stored_observations(builder: InputBuilderProtocol) -> dict[str, ArraySpec]:
    return {name: column.spec for name, column in builder.stored.items()}


def fits_device(size: int, builder: InputBuilderProtocol, device: torch.device) -> bool:
    """Also False if a user's connector learns: it runs on the host, so every batch would be read back."""
    if device.type in ("cpu", "mps") or builder.scalings() is None:  # mps lacks float64, and shares memory
        return False
    return device.type != "cuda" or size <= _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]


def require_host_room(rows: int, key: str, bytes_each: int, hardware: Hardware) -> None:
    """`key` is the config key that sets `rows`, for all ranks. The host holds its own ranks' shares."""
    local, ranks = hardware.local_ranks, hardware.ranks.size
    on_host, shared = bytes_each * local / ranks, f" for {local} of {ranks} ranks" if ranks > 1 else ""
    if (memory := usable_memory()) and rows * on_host > _HOST_SHARE * memory:
        raise InputError(
            f"A replay of {rows:,} observations takes {rows * on_host / 2**30:,.1f} GiB{shared}, and the "
            f"learner has {memory / 2**30:,.1f} GiB of memory in all. Set {key} to "
            f"{int(_HOST_SHARE * memory / on_host)} or less."
        )
