"""The replay replay: the newest steps, each with its search's policy and its episode's outcome."""

from collections.abc import Mapping

import numpy as np
import torch

from distrl.algorithms.alphazero.layout import search_columns
from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Sight
from distrl.core.specs import Array, ArraySpec
from distrl.replay.blocks import Blocks
from distrl.replay.buffer import STEP, TRUNCATED
from distrl.replay.room import allocate_buffer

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
        sight: Sight,
        device: torch.device,
        copies: int = 1,
    ) -> None:
        self._gamma, self._lambda = gamma, settings.value_lambda
        steps: Mapping[str, ArraySpec] = {
            **{name: column.spec for name, column in search_columns(actions).items()},
            **dict.fromkeys(("reward", "target"), ArraySpec((), "float32")),
        }
        self.ring = allocate_buffer(
            settings.replay_size, "alphazero.replay_size", sight, steps, device, copies=copies
        )
        self.archive = Blocks(self.ring)

    def add(self, fragment: Fragment) -> None:
        arrays = fragment.arrays | {"target": fragment["search_value"]}
        changed = self.ring.add(Fragment(fragment.version, arrays, fragment.source))
        self.archive.note(changed)
        kinds = self.ring.kinds(changed)
        self._settle(changed[kinds != STEP], kinds[kinds != STEP] >= TRUNCATED)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Evenly among the steps, of which there is at least one."""
        rows = np.zeros(0, np.int64)
        while len(rows) < count:
            drawn = rng.integers(self.ring.tail, self.ring.head, count)
            rows = np.append(rows, drawn[self.ring.kinds(drawn) == STEP])
        return rows[:count]

    def _settle(self, rows: Array, has_ended: Array) -> None:
        """Walks back from the newest row of each episode.

        What came of a random move says nothing of the policy, so there the search's value takes over.
        """
        ring, rest, is_known, settled = self.ring, np.zeros(len(rows)), has_ended, []
        for _ in range(HORIZON):
            rows = ring.get("previous", rows)
            if not (is_held := ring.kinds(rows) == STEP).all():
                rows, rest, is_known = rows[is_held], rest[is_held], is_known[is_held]
            if not len(rows):
                break
            searched, is_known = ring.get("search_value", rows), is_known & ~ring.get("is_random", rows)
            target = np.where(is_known, ring.get("reward", rows) + self._gamma * rest, searched)
            ring.write(rows, {"target": target})
            rest, is_known = searched + self._lambda * (target - searched), np.ones(len(rows), bool)
            settled.append(rows)
        self.archive.note(np.concatenate([rows[:0], *settled]))
