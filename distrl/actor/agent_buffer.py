"""A rollout buffer in which each agent fills its rows at a pace of its own."""

from collections.abc import Callable

import numpy as np

from distrl.actor.buffer import RolloutBuffer
from distrl.core.fragment import FragmentSpec
from distrl.core.specs import MASK, Array, Arrays, take


class AgentBuffer(RolloutBuffer):
    """A slot's rows are its agent's consecutive steps, whatever the others did between them.

    The rows that a slot has not filled by the end of a fragment are invalid. They hold the observation that
    its next step starts from, which its last step is bootstrapped from.
    """

    def __init__(self, spec: FragmentSpec) -> None:
        super().__init__(spec)
        self.next_rows = np.zeros(spec.envs, np.int64)
        self._ends: list[tuple[Array, Arrays]] = []  # as indices into [row, slot], with the last observations

    @property
    def is_full(self) -> Array:
        """[slot]"""
        return np.asarray(self.next_rows == self._rows)

    def start(self, obs: Arrays, empty: Callable[..., Array]) -> None:
        """Starts a fragment. `obs` has each slot's newest observation."""
        self.next_rows[:] = first = self.begin([obs], empty).start
        for name in self._spec.columns:
            self.arrays[name][first:] = name == MASK  # an invalid row allows every action

    def add(self, slots: Array, columns: Arrays) -> None:
        """Gives each of the slots its next row. A row without the column `valid` is invalid."""
        arrays, index = self.arrays, (self.next_rows[slots], slots)
        for name, values in columns.items():
            arrays[name][index] = values
        self.next_rows[slots] += 1

    def add_ends(self, slots: Array, final_obs: Arrays) -> None:
        """Stores the last observations of the episodes that the slots' newest rows have ended."""
        self._ends.append(((self.next_rows[slots] - 1) * self._spec.envs + slots, final_obs))

    def finish(self, obs: Arrays) -> Arrays:
        """Returns the fragment's arrays. `obs` has each slot's newest observation."""
        spec, arrays = self._spec, self.arrays
        rows, slots = np.nonzero(np.arange(self._rows + 1)[:, None] >= self.next_rows)
        for name, values in obs.items():
            arrays[name][rows, slots] = values[slots]
        if ends := self._ends:
            indices = np.concatenate([one for one, _ in ends])
            finals = {name: np.concatenate([last[name] for _, last in ends]) for name in obs}
            order = indices.argsort()
            end_rows, firsts = np.unique(indices[order] // spec.envs, return_index=True)
            for row, some in zip(end_rows.tolist(), np.split(order, firsts[1:]), strict=True):
                self.note_ends(row, take(finals, some))
        fragment, self._ends = self.cut(), []
        newest = self.next_rows + np.arange(spec.length - self._rows, 0)[:, None]
        self._kept = {name: array[newest, np.arange(spec.envs)] for name, array in arrays.items()}
        return fragment
