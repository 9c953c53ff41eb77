"""AlphaZero's rows: what the network trains on lies on a device, and what decides the targets on the host."""

from collections.abc import Mapping

import numpy as np
import torch

from distrl.compute.transfer import Uploader
from distrl.core.fragment import Fragment
from distrl.core.specs import Array, Arrays, ArraySpec
from distrl.replay.buffer import LOST, ReplayBuffer, lazy_zeros
from distrl.replay.room import HOST

POLICY = "policy"


class SearchBuffer(ReplayBuffer):
    """Observations and the search's policy lie on `large_device`. The other `columns` are NumPy's.

    Those are a few numbers for each row. Outcomes are found by walking back through episodes of unknown
    length, which on a device would take a read-back, or a kernel for each step that there might be.
    """

    def __init__(
        self,
        capacity: int,
        observations: Mapping[str, ArraySpec],
        steps: Mapping[str, ArraySpec],
        large_device: torch.device,
    ) -> None:
        self._small = [name for name in steps if name != POLICY]
        super().__init__(capacity, observations, steps, HOST, large_device)
        self.large_device, self._upload_large = large_device, Uploader(large_device)
        self.tensors[POLICY] = lazy_zeros(capacity, steps[POLICY], large_device)
        self.columns = {
            name: one.numpy() for name, one in self.tensors.items() if name not in (*observations, POLICY)
        }

    def get(self, name: str, rows: Array) -> Array:
        return self.columns[name].take(self._places(rows), 0)

    def kinds(self, rows: Array) -> Array:
        return np.where(rows >= self.tail, self.get("kind", rows), LOST)

    def write(self, rows: Array, arrays: Arrays) -> None:
        places, large = self._places(rows), {}
        for name, values in arrays.items():
            if name in self.columns:
                self.columns[name][places] = values
            else:
                large[name] = values
        if large:
            sent = self._upload_large.arrays(large | {"places": places})
            for name in large:
                self._put(name, sent["places"], sent[name])

    def prepare(self, fragment: Fragment) -> Fragment:
        return self._upload_large.ahead(fragment, self._large_arrays(fragment))

    def add(self, fragment: Fragment) -> Array:
        """With one upload of indices beside that of `prepare`."""
        changed, links = self._link(fragment)
        valid, step_places = fragment["valid"], links["step_places"]
        for name in ("kind", "previous"):
            self.columns[name][links["places"]] = links[name]
        for name in ("kind", "next"):
            self.columns[name][step_places] = links[f"step/{name}"]
        for name in self._small:
            self.columns[name][step_places] = fragment[name][valid]

        indices = {name: links[name] for name in ("frames", "places", "step_places")}
        indices["steps"] = np.flatnonzero(valid)
        sent = self._upload_large.finish(fragment, self._large_arrays(fragment) | indices)
        new, last = sent["places"].tensor_split([len(links["frames"])])
        for name in self.observations:
            self._put(name, new, sent[name].flatten(0, 1).index_select(0, sent["frames"]))
            self._put(name, last, sent[f"final_{name}"])
        self._put(POLICY, sent["step_places"], sent[POLICY].flatten(0, 1).index_select(0, sent["steps"]))
        return changed

    def _large_arrays(self, fragment: Fragment) -> Arrays:
        return self._observation_arrays(fragment) | {POLICY: fragment[POLICY]}

    def _places(self, rows: Array) -> Array:
        """NumPy divides by one number several times faster than it takes a remainder."""
        places: Array = rows - rows // self.capacity * self.capacity
        return places
