"""AlphaZero's replay buffer: the newest steps, each with its search's policy and its episode's outcome."""

from dataclasses import replace

import numpy as np
import torch

from distrl.algorithms.alphazero.planner import SO_FAR, search_columns
from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Hardware
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.specs import Array, Arrays, ArraySpec
from distrl.replay.blocks import ReplayBlocks
from distrl.replay.buffer import (
    HOST,
    LINKS,
    LOST,
    STEP,
    TRUNCATED,
    ReplayBuffer,
    fits_device,
    require_host_room,
    row_bytes,
    stored_observations,
)

POLICY = "policy"
_HORIZON = 1000  # steps; beyond it, the search's value replaces the rest of an episode's return


class SearchReplay(ReplayBuffer):
    """Adds the column `target`, which is the first player's discounted return from each step on.

    Until an episode ends, the newest search's value estimates the rest of its return. So its steps can be
    trained on at once, and nothing waits for an episode that is endless or whose actor is gone.

    Observations and policies go on the device if they fit. The other `columns` are small NumPy arrays: the
    targets come from walking back through episodes of unknown length, which a device does badly.
    """

    def __init__(
        self,
        settings: AlphaZeroSettings,
        actions: int,
        gamma: float,
        builder: InputBuilderProtocol,
        hardware: Hardware,
    ) -> None:
        device = torch.device(hardware.device)
        self._gamma, self._lambda = gamma, settings.value_lambda
        steps = {name: column.spec for name, column in search_columns(actions).items()}
        steps |= dict.fromkeys(("reward", "target"), ArraySpec((), "float32"))
        self._small_steps = [name for name in steps if name != POLICY]
        rows, observations = -(-settings.replay_size // hardware.ranks.size), stored_observations(builder)
        large_bytes = row_bytes(observations) + steps[POLICY].nbytes
        fits = fits_device(rows * large_bytes, builder, device)
        host_bytes = row_bytes(observations, steps, LINKS) - large_bytes * fits
        require_host_room(settings.replay_size, "alphazero.replay_size", host_bytes, hardware)
        on_host = [*self._small_steps, *LINKS]
        super().__init__(rows, observations, steps, device if fits else HOST, on_host)
        self.columns = {name: self.tensors[name].numpy() for name in on_host}
        self.replay_store = ReplayBlocks(self)

    def get(self, name: str, rows: Array) -> Array:
        if name not in self.columns:
            return super().get(name, rows)
        return self.columns[name].take(self._slots(rows), 0)

    def write(self, rows: Array, arrays: Arrays) -> None:
        slots = self._slots(rows)
        for name in arrays.keys() & self.columns.keys():
            self.columns[name][slots] = arrays[name]
        if large := {name: values for name, values in arrays.items() if name not in self.columns}:
            super().write(rows, large)

    def add(self, fragment: Fragment) -> Array:
        """Takes one upload of indices beside that of `prepare`."""
        fragment = replace(fragment, arrays=fragment.arrays | {"target": fragment["search_value"]})
        changed, links = self._link(fragment)
        valid, step_slots = fragment["valid"], links["step_slots"]
        for name in ("kind", "previous"):
            self.columns[name][links["slots"]] = links[name]
        for name in ("kind", "next"):
            self.columns[name][step_slots] = links[f"step/{name}"]
        for name in self._small_steps:
            self.columns[name][step_slots] = fragment[name][valid]

        indices = {name: links[name] for name in ("frames", "slots", "step_slots")}
        indices["steps"] = np.flatnonzero(valid)
        sent = self.upload.finish(fragment, self._large_arrays(fragment) | indices)
        self._put_observations(sent)
        self._put(POLICY, sent["step_slots"], sent[POLICY].flatten(0, 1).index_select(0, sent["steps"]))

        self.replay_store.mark_changed(changed)
        kinds = self._kinds(changed)
        self._update_targets(changed[kinds != STEP], kinds[kinds != STEP] >= TRUNCATED)
        return changed

    def clip(self, limit: float, values: bool) -> None:
        """Clips the stored returns so far. With `values`, also the rewards, targets and search values."""
        names = ("reward", "target", "search_value") if values else ()
        for column in (self.columns[SO_FAR][:, 1], *(self.columns[name] for name in names)):
            column.clip(-limit, limit, out=column)
        self.replay_store.mark_changed(np.arange(self.tail, self.head))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Rows [count], uniformly among the steps. There must be at least one."""
        rows = np.zeros(0, np.int64)
        while len(rows) < count:
            drawn = rng.integers(self.tail, self.head, count)
            rows = np.append(rows, drawn[self._kinds(drawn) == STEP])
        return rows[:count]

    def _update_targets(self, rows: Array, has_ended: Array) -> None:
        """Walks back from the newest row of each episode.

        What follows a random move says nothing about the policy, so there the search's value is the target.
        """
        rest, is_known, updated = np.zeros(len(rows)), has_ended, []
        for _ in range(_HORIZON):
            rows = self.get("previous", rows)
            if not (is_step := self._kinds(rows) == STEP).all():
                rows, rest, is_known = rows[is_step], rest[is_step], is_known[is_step]
            if not len(rows):
                break
            searched, is_known = self.get("search_value", rows), is_known & ~self.get("is_random", rows)
            target = np.where(is_known, self.get("reward", rows) + self._gamma * rest, searched)
            self.columns["target"][self._slots(rows)] = target
            rest, is_known = searched + self._lambda * (target - searched), np.ones(len(rows), bool)
            updated.append(rows)
        self.replay_store.mark_changed(np.concatenate([rows[:0], *updated]))

    def _kinds(self, rows: Array) -> Array:
        return np.where(rows >= self.tail, self.get("kind", rows), LOST)

    def _large_arrays(self, fragment: Fragment) -> Arrays:
        return super()._large_arrays(fragment) | {POLICY: fragment[POLICY]}

    def _slots(self, rows: Array) -> Array:
        """`rows % capacity`. NumPy divides by a scalar several times faster than it takes a remainder."""
        slots: Array = rows - rows // self.capacity * self.capacity
        return slots
