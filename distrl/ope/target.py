"""What the policy under judgement would have done at each logged step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError
from distrl.core.spaces import Actions
from distrl.core.specs import Array, Arrays, Columns
from distrl.datasets.episodes import MAX_BYTES, Episodes
from distrl.ope.estimators import log_weights

DRAWS = 4  # at each step, of a policy whose actions cannot be listed
# Among `seen`, a continuous policy's noise-free action. The value jumps where that does, and a small network
# would not find those places.
AIM = "state/aim"
NO_DENSITY = "the policy gives no density for its continuous actions"


@dataclass(frozen=True)
class Target:
    """It has `shares` if an action is one choice, and else `draws`. Actions are `ActionValues` rows."""

    episodes: Episodes
    kind: str  # stochastic or greedy; given, of a callable that returns actions
    actions: Actions
    seen: Arrays  # [step, ...] all that the future depends on: the observation, and the policy's memory
    columns: Columns  # describe `seen`
    shares: Array | None  # [step, choice]
    draws: Array | None  # [step, draw, value], clipped
    log_prob: Array | None  # [step] of the logged action
    obstacle: str = NO_DENSITY  # why there is no `log_prob`

    @cached_property
    def values(self) -> ActionValues:
        return ActionValues(self.actions)

    @cached_property
    def taken(self) -> Array:
        """[step, value] the logged actions as the environment got them."""
        return self.values.clipped(self.episodes.action)

    @cached_property
    def chosen(self) -> Array:
        """[step] with `shares`, the logged action's place among them."""
        chosen: Array = (self.episodes.action[:, 0] - self.values.low[0]).astype(np.int64)
        return chosen

    @cached_property
    def log_ratio(self) -> Array | None:
        """[step] the target's probability of the logged action, over the behaviour policy's."""
        if self.log_prob is None or self.episodes.log_prob is None:
            return None
        ratio: Array = self.log_prob - self.episodes.log_prob
        return ratio

    @cached_property
    def log_weight(self) -> Array | None:
        """[step] the sum of `log_ratio` over its episode so far."""
        return None if self.log_ratio is None else log_weights(self.episodes, self.log_ratio)

    @property
    def why_no_ratio(self) -> str:
        return "the logs have no action probabilities" if self.episodes.log_prob is None else self.obstacle


def shares_of(draws: Array, values: ActionValues) -> Array:
    """Draws [step, draw, 1] of one choice -> [step, choice]"""
    shares: Array = (draws == np.arange(values.low[0], values.high[0] + 1)).mean(1, dtype=np.float32)
    return shares


def certain_log_prob(action: Array, logged: Array) -> Array:
    """[step] of the logged discrete action, for a policy that takes `action` [step, value] for certain."""
    return np.where((action == logged).all(1), 0.0, -np.inf)


class StepArrays(dict[str, Array]):
    """Arrays [step, ...] that are filled some rows at a time."""

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes

    def put(self, rows: Array, arrays: Arrays) -> None:
        for name, values in arrays.items():
            if name not in self:
                self._require_room(values[0].nbytes + sum(one[0].nbytes for one in self.values()))
                self[name] = np.empty((self._episodes.steps, *values.shape[1:]), values.dtype)
            self[name][rows] = values

    def _require_room(self, step_bytes: int) -> None:
        if step_bytes * self._episodes.steps > MAX_BYTES:
            raise InputError(
                f"The policy's inputs and actions for all of {self._episodes.source} would take more than "
                f"{MAX_BYTES >> 30} GiB. Use at most {MAX_BYTES // step_bytes:,} steps."
            )
