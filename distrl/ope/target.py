"""What the target policy would have done at each logged step. The estimators know no more of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError
from distrl.core.specs import Array, Arrays, Columns
from distrl.datasets.episodes import MAX_BYTES, Episodes

DRAWS = 4  # actions that are sampled at each step from a policy whose actions cannot be listed
# A continuous policy's greedy action is part of `Target.state`. The value jumps where that action does, and a
# small network would not find those places by itself.
GREEDY_ACTION = "state/greedy_action"
NO_DENSITY = "the policy gives no density for its continuous actions"

OnProgress = Callable[[float], None]  # is called with the share of the work that is done


def no_progress(share: float) -> None:
    pass


@dataclass(frozen=True)
class Target:
    """It has probabilities if an action is one discrete choice, and sampled actions otherwise."""

    episodes: Episodes
    kind: str  # "stochastic", "greedy", or "given" for a callable that returns actions
    action_values: ActionValues  # describes the last axis of an action
    state: Arrays  # [step, ...] all that the future depends on: the observation and the policy's memory
    state_columns: Columns
    probs: Array | None  # [step, choice] the probability of each action
    draws: Array | None  # [step, draw, value] sampled actions, clipped to their bounds
    log_prob: Array | None  # [step] of the logged action
    why_no_log_prob: str

    @cached_property
    def taken(self) -> Array:
        """[step, value] the logged actions as the environment received them."""
        return self.action_values.clipped(self.episodes.action)

    @cached_property
    def taken_index(self) -> Array:
        """[step] the logged action's number from 0, if it is one discrete choice."""
        index: Array = (self.episodes.action[:, 0] - self.action_values.low[0]).astype(np.int64)
        return index

    @cached_property
    def log_ratio(self) -> Array | None:
        """[step] the log of the importance ratio: the target's probability over the behaviour policy's."""
        if self.log_prob is None or self.episodes.log_prob is None:
            return None
        log_ratio: Array = self.log_prob - self.episodes.log_prob
        return log_ratio

    @property
    def why_no_ratio(self) -> str:
        if self.episodes.log_prob is None:
            return "the logs have no action probabilities"
        return self.why_no_log_prob


def action_frequencies(draws: Array, values: ActionValues) -> Array:
    """Samples of one discrete choice [step, draw, 1] -> [step, choice]"""
    frequencies: Array = (draws == np.arange(values.low[0], values.high[0] + 1)).mean(1, dtype=np.float32)
    return frequencies


def deterministic_log_prob(action: Array, logged: Array) -> Array:
    """[step] the logged action's log-probability under a policy that always takes `action` [step, value]."""
    return np.where((action == logged).all(1), 0.0, -np.inf)


class StepArrays(dict[str, Array]):
    """Arrays [step, ...] that are filled some rows at a time, within a limit on their total size."""

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes

    def put(self, rows: Array, arrays: Arrays) -> None:
        for name, values in arrays.items():
            if name not in self:
                self._require_room(values[0].nbytes + sum(array[0].nbytes for array in self.values()))
                self[name] = np.empty((self._episodes.steps, *values.shape[1:]), values.dtype)
            self[name][rows] = values

    def _require_room(self, step_bytes: int) -> None:
        if step_bytes * self._episodes.steps > MAX_BYTES:
            raise InputError(
                f"The policy's inputs and actions for all of {self._episodes.source} would take more than "
                f"{MAX_BYTES >> 30} GiB. Use at most {MAX_BYTES // step_bytes:,} steps."
            )
