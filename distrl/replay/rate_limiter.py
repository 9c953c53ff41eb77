"""Keeps the ratio of gradient updates to environment steps."""

import math

from distrl.core.errors import InputError

# Batches are drawn several at a time, which spreads the cost of drawing, but delays new priorities.
MAX_BATCHES, _MAX_DRAWN_BYTES = 16, 16 << 20
_MIN_FRAGMENTS = 4


class RateLimiter:
    """After the warm-up, each environment step adds `updates_per_step` to the pending updates.

    They become due in multiples of `group`, and the remainder carries over.
    """

    def __init__(
        self,
        updates_per_step: float,
        warmup_steps: int,
        batch_bytes: int,
        max_batches: int = MAX_BATCHES,
        group: int = 1,
    ) -> None:
        self.pending = 0.0
        self._updates_per_step, self._warmup_steps = updates_per_step, warmup_steps
        self._at_once = max(min(_MAX_DRAWN_BYTES // batch_bytes, max_batches), group)
        self._group = group

    def add_steps(self, new_steps: int, all_steps: int) -> None:
        self.pending += self._updates_per_step * min(max(all_steps - self._warmup_steps, 0), new_steps)

    def due(self) -> int:
        """How many updates to make next."""
        return min(math.floor(self.pending + 1e-9), self._at_once) // self._group * self._group

    def record_updates(self, updates: int) -> None:
        self.pending -= updates


def require_replay_size(
    section: str, size: int, rollout_length: int, envs_per_actor: int, ranks: int = 1
) -> None:
    if (needed := _MIN_FRAGMENTS * (rollout_length + 1) * envs_per_actor * ranks) > size:
        shared = f" with {ranks} learner ranks" if ranks > 1 else ""
        raise InputError(
            f"{section}.replay_size is {size:,}, but fragments of this size need {needed:,}{shared}. Raise "
            f"it, or lower envs_per_actor or {section}.rollout_length."
        )
