"""The ratio of updates to environment steps."""

import math

from distrl.core.errors import InputError

# Batches are drawn several at a time, which spreads the cost of drawing, but delays new priorities.
MOST_BATCHES, _MOST_DRAWN_BYTES = 16, 16 << 20
_LEAST_FRAGMENTS = 4


class RateLimiter:
    """Each step after the warm-up earns `updates_per_step` updates.

    They fall due in whole groups of `group`, and the rest carries over.
    """

    def __init__(
        self,
        updates_per_step: float,
        warmup_steps: int,
        batch_bytes: int,
        most_batches: int = MOST_BATCHES,
        group: int = 1,
    ) -> None:
        self.owed = 0.0
        self._updates_per_step, self._warmup_steps = updates_per_step, warmup_steps
        self._at_once = max(min(_MOST_DRAWN_BYTES // batch_bytes, most_batches), group)
        self._group = group

    def earn(self, new_steps: int, all_steps: int) -> None:
        self.owed += self._updates_per_step * min(max(all_steps - self._warmup_steps, 0), new_steps)

    def due(self) -> int:
        """How many batches to draw next."""
        return min(math.floor(self.owed + 1e-9), self._at_once) // self._group * self._group

    def pay(self, updates: int) -> None:
        self.owed -= updates


def require_replay_size(section: str, size: int, rollout_length: int, envs_per_actor: int) -> None:
    if (least := _LEAST_FRAGMENTS * (rollout_length + 1) * envs_per_actor) > size:
        raise InputError(
            f"{section}.replay_size is {size:,}, but fragments of this size need {least:,}. Raise it, or "
            f"lower envs_per_actor or {section}.rollout_length."
        )
