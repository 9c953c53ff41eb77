"""Preallocated rows on a device, one for each observation, linked into episodes."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from distrl.compute.transfer import Uploader
from distrl.core.fragment import Fragment
from distrl.core.specs import Array, Arrays, ArraySpec

# A row's kind.
LOST = 0  # overwritten, or missing from the disk
STEP = 1  # its action, reward and `next` are filled in
OPEN = 2  # the step from it has not arrived
TRUNCATED, TERMINATED = 3, 4  # an episode's true last observation

# A row's `previous`, where that is not a row.
FIRST, UNKNOWN = -1, -2

LINKS = {"kind": ArraySpec((), "uint8"), "previous": ArraySpec((), "int64"), "next": ArraySpec((), "int64")}


def row_bytes(*sides: Mapping[str, ArraySpec]) -> int:
    return sum(spec.nbytes for side in sides for spec in side.values())


def lazy_zeros(rows: int, spec: ArraySpec, device: torch.device) -> Tensor:
    """On the host, NumPy's zeros take memory only as they are written; torch's take it all at once."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros((rows, *spec.shape), spec.dtype))
    return torch.zeros(rows, *spec.shape, dtype=getattr(torch, spec.dtype), device=device)


class ReplayBuffer:
    """Rows are numbered without end, and the row `n` lies at the place `n % capacity`.

    Steps and links lie on `device`, and so do observations unless they have a device of their own. The host
    works out a fragment's rows from its flags, so it never has to read them back.
    """

    def __init__(
        self,
        capacity: int,
        observations: Mapping[str, ArraySpec],
        steps: Mapping[str, ArraySpec],
        device: torch.device,
        observation_device: torch.device | None = None,
    ) -> None:
        self.capacity, self.device = capacity, device
        self.first = 0  # rows before it did not come back from the disk
        self.holes = np.zeros(0, np.int64)  # nor did these
        self.head = 0  # the next row's number
        self.steps = 0  # added so far
        self.row_bytes = row_bytes(observations, steps, LINKS)
        self.observations = {
            name: lazy_zeros(capacity, spec, observation_device or device)
            for name, spec in observations.items()
        }
        self.tensors = self.observations | {
            name: lazy_zeros(capacity, spec, device) for name, spec in {**steps, **LINKS}.items()
        }
        self.upload = Uploader(device)
        self._upload_observations = Uploader(observation_device) if observation_device else self.upload
        self._step_names = list(steps)
        self._open_rows: dict[int, Array] = {}  # by source, [env]: where its next fragment goes on, or FIRST
        self._streams: dict[int | None, tuple[int, int]] = {}  # by source: its environments, its last head

    @property
    def tail(self) -> int:
        """The oldest row's number."""
        return max(self.first, self.head - self.capacity)

    @property
    def size(self) -> int:
        return self.head - self.tail - len(self.holes) + int(self.holes.searchsorted(self.tail))

    @property
    def streams(self) -> int:
        """How many environments may have rows here. Each has at most two episodes that are held in part."""
        return sum(envs for envs, head in self._streams.values() if head > self.tail)

    def note_restored(self, streams: int) -> None:
        self._streams[None] = streams, self.head

    def read(self, name: str, rows: Tensor) -> Tensor:
        """A copy [row, ...] of a column."""
        return self.read_all([name], rows)[name]

    def read_all(self, names: Iterable[str], rows: Tensor) -> dict[str, Tensor]:
        """Of columns that lie on one device."""
        places, columns = rows % self.capacity, {}
        for name in names:
            places = _beside(self.tensors[name], places, self._upload_observations)
            columns[name] = self.tensors[name].index_select(0, places)
        return columns

    def read_kinds(self, rows: Tensor) -> Tensor:
        return self.read("kind", rows) * (rows >= self.tail)  # LOST is 0

    def write(self, rows: Array, arrays: Arrays) -> None:
        places = self.upload(rows % self.capacity)
        for name, values in arrays.items():
            upload = self._upload_observations if name in self.observations else self.upload
            self._put(name, places, upload(values))

    def prepare(self, fragment: Fragment) -> Fragment:
        """Begins the upload of what `add` will store. Any thread may call it."""
        return self._upload_observations.ahead(fragment, self._observation_arrays(fragment))

    def add(self, fragment: Fragment) -> Array:
        """Returns the rows that changed. A source's fragments must come in order, and none may be missing."""
        changed, links = self._link(fragment)
        stored = self._upload_observations.finish(fragment, self._observation_arrays(fragment))
        # Steps are small, and their rewards may have changed since `prepare`, so they travel with the links.
        steps = {f"step/{name}": _step_column(fragment, name)[fragment["valid"]] for name in self._step_names}
        sent = self.upload.arrays(links | steps)
        new, last = sent["places"].tensor_split([len(links["frames"])])
        for name, tensor in self.observations.items():
            frames = _beside(tensor, sent["frames"], self._upload_observations)
            self._put(name, new, stored[name].flatten(0, 1).index_select(0, frames))
            if len(last):
                self._put(name, last, stored[f"final_{name}"])
        for name in ("kind", "previous"):
            self._put(name, sent["places"], sent[name])
        for name in (*self._step_names, "kind", "next"):
            self._put(name, sent["step_places"], sent[f"step/{name}"])
        return changed

    def _link(self, fragment: Fragment) -> tuple[Array, Arrays]:
        """Gives out rows. Returns those that change, and what to write at the new ones and at the steps."""
        valid, done = fragment["valid"], fragment.done
        (length, envs), goes_on, ends = valid.shape, valid & ~done, int(done.sum())
        left_open = self._open_rows.get(fragment.source, np.full(envs, FIRST))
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
        before = np.vstack([np.where(left_open < 0, FIRST, UNKNOWN), np.where(goes_on, rows[:-1], FIRST)])
        after = rows[1:].copy()
        after[done] = added[len(frames) :]
        self._open_rows[fragment.source] = rows[-1]
        self._streams[fragment.source] = envs, self.head

        kinds = np.full(len(added), OPEN, np.uint8)
        kinds[len(frames) :] = np.where(fragment["terminated"][done], TERMINATED, TRUNCATED)
        return (
            np.concatenate([left_open[survives], added]),
            {
                "frames": frames,  # of the fragment's [(time + 1) * env]; the episodes' last ones follow them
                "places": added % self.capacity,
                "kind": kinds,
                "previous": np.concatenate([before[is_new], rows[:-1][done]]),
                "step_places": rows[:-1][valid] % self.capacity,
                "step/kind": np.full(fragment.steps, STEP, np.uint8),
                "step/next": after[valid],
            },
        )

    def _observation_arrays(self, fragment: Fragment) -> Arrays:
        return {key: fragment[key] for name in self.observations for key in (name, f"final_{name}")}

    def _put(self, name: str, places: Tensor, values: Tensor) -> None:
        tensor = self.tensors[name]
        tensor[_beside(tensor, places, self._upload_observations)] = values.to(tensor.dtype)


def _beside(tensor: Tensor, indices: Tensor, upload: Uploader) -> Tensor:
    return indices if indices.device == tensor.device else upload(indices.numpy())


def _step_column(fragment: Fragment, name: str) -> Array:
    return fragment.as_acted(name.removeprefix("raw/")) if name.startswith("raw/") else fragment[name]
