"""Updates that a device may still be working on. Their weights and metrics are checked later, in order."""

import functools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.core.parameters import Parameters
from distrl.learner.metrics import Metrics, read_together
from distrl.learner.state import Diverged, TrainState, require_finite
from distrl.telemetry.catalog import Figures
from distrl.telemetry.stopwatch import Stopwatch


class _Unread(NamedTuple):
    before: Progress
    metrics: Metrics
    lag: float


class PendingUpdates:
    def __init__(self, state: TrainState) -> None:
        self.stopwatch = Stopwatch("wait", "update", "publish", "report")
        self.latest: Figures = {}  # the last value of each metric that has been read
        self.on_checked: Callable[[Progress, Callable[[], Checkpoint] | None], None] = lambda *_: None
        self._state = state
        self._reached = state.progress.model_copy()
        self._running: deque[tuple[Progress, Parameters]] = deque()
        self._unread: list[_Unread] = []

    def add(self, metrics: Metrics, lag: float) -> None:
        """Of the update that the state has just made."""
        before, self._reached = self._reached, self._state.progress.model_copy()
        self._running.append((self._reached, parameters := self._state.parameters))
        if parameters.weights.is_ready and not self._unread:  # the update has checked itself
            self.latest |= {**metrics, "policy_lag": lag}
        else:
            self._unread.append(_Unread(before, metrics, lag))

    def check(self, running: int) -> None:
        """The weights of all updates but the last `running`. `on_checked` gets a policy that may be best."""
        while len(self._running) > running:
            reached, parameters = self._running[0]
            if not _is_finite(parameters):
                self.read()  # raises, and names the metrics too
            self._running.popleft()
            policy = functools.partial(self._state.policy_at, reached, parameters)
            self.on_checked(reached, policy if self._state.is_ranked_by_return else None)

    def read(self) -> None:
        """Waits for the device, and raises `Diverged` for the first update that gave NaN or infinity."""
        unread, self._unread = self._unread, []
        if not (unread and self._state.is_whole):
            return
        self.stopwatch.lap("report")
        broken = [parameters.version for _, parameters in self._running if not _is_finite(parameters)]
        read_together([update.metrics for update in unread])
        self.stopwatch.lap("update")
        for before, metrics, lag in unread:
            try:
                require_finite(before, metrics, before.version + 1 not in broken)
            except Diverged:
                self._running.clear()
                self._state.fail_at(before)
                raise
            self.latest |= {**metrics, "policy_lag": lag}

    def snapshot(self) -> Checkpoint:
        self.read()
        self.check(0)
        return self._state.snapshot()


def _is_finite(parameters: Parameters) -> bool:
    return parameters.weights.is_ready or parameters.weights.is_finite
