"""The replay: the newest steps, each with its search's policy and its episode's outcome."""

from dataclasses import replace

import numpy as np
import torch

from distrl.algorithms.alphazero.buffer import POLICY, SearchBuffer
from distrl.algorithms.alphazero.layout import SO_FAR, search_columns
from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.core.fragment import Fragment
from distrl.core.interfaces import InputBuilderProtocol
from distrl.core.specs import Array, ArraySpec
from distrl.replay.blocks import Blocks
from distrl.replay.buffer import LINKS, STEP, TRUNCATED, row_bytes
from distrl.replay.room import HOST, fits_device, require_host_room, stored_observations

HORIZON = 1000  # steps; beyond it, the search's value stands for the rest of an episode


class Replay:
    """Its column `target` is the first player's discounted return from each step on.

    Until an episode ends, the newest search's value stands for the rest of it. So its steps can be learned
    from at once, and nothing waits for an episode that is endless, or whose actor is gone.
    """

    def __init__(
        self,
        settings: AlphaZeroSettings,
        actions: int,
        gamma: float,
        sight: InputBuilderProtocol,
        device: torch.device,
        copies: int = 1,
    ) -> None:
        self._gamma, self._lambda = gamma, settings.value_lambda
        steps = {
            **{name: column.spec for name, column in search_columns(actions).items()},
            **dict.fromkeys(("reward", "target"), ArraySpec((), "float32")),
        }
        rows, observations = settings.replay_size, stored_observations(sight)
        large = row_bytes(observations) + steps[POLICY].nbytes
        fits = fits_device(rows * large, sight, device)
        on_host = row_bytes(observations, steps, LINKS) - large * fits
        require_host_room(rows, "alphazero.replay_size", on_host, copies)
        self.buffer = SearchBuffer(rows, observations, steps, device if fits else HOST)
        self.archive = Blocks(self.buffer)

    def add(self, fragment: Fragment) -> None:
        arrays = fragment.arrays | {"target": fragment["search_value"]}
        changed = self.buffer.add(replace(fragment, arrays=arrays))
        self.archive.note(changed)
        kinds = self.buffer.kinds(changed)
        self._settle(changed[kinds != STEP], kinds[kinds != STEP] >= TRUNCATED)

    def limit(self, most: float, values: bool) -> None:
        """Clips the returns so far that it holds, and with `values` all else in the rewards' unit."""
        columns = self.buffer.columns
        names = ("reward", "target", "search_value") if values else ()
        for column in (columns[SO_FAR][:, 1], *(columns[name] for name in names)):
            column.clip(-most, most, out=column)
        self.archive.note(np.arange(self.buffer.tail, self.buffer.head))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Evenly among the steps, of which there is at least one."""
        rows = np.zeros(0, np.int64)
        while len(rows) < count:
            drawn = rng.integers(self.buffer.tail, self.buffer.head, count)
            rows = np.append(rows, drawn[self.buffer.kinds(drawn) == STEP])
        return rows[:count]

    def _settle(self, rows: Array, has_ended: Array) -> None:
        """Walks back from the newest row of each episode.

        What came of a random move says nothing of the policy, so there the search's value takes over.
        """
        buffer, rest, is_known, settled = self.buffer, np.zeros(len(rows)), has_ended, []
        for _ in range(HORIZON):
            rows = buffer.get("previous", rows)
            if not (is_held := buffer.kinds(rows) == STEP).all():
                rows, rest, is_known = rows[is_held], rest[is_held], is_known[is_held]
            if not len(rows):
                break
            searched, is_known = buffer.get("search_value", rows), is_known & ~buffer.get("is_random", rows)
            target = np.where(is_known, buffer.get("reward", rows) + self._gamma * rest, searched)
            buffer.write(rows, {"target": target})
            rest, is_known = searched + self._lambda * (target - searched), np.ones(len(rows), bool)
            settled.append(rows)
        self.archive.note(np.concatenate([rows[:0], *settled]))
