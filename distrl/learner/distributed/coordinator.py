"""Learner ranks find each other, and agree on when to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from distrl.config.schema import Config
from distrl.core import heartbeat
from distrl.core.ranks import ALONE, Ranks
from distrl.core.signals import StopRequest
from distrl.learner.distributed.broadcast import require_supported
from distrl.learner.distributed.rank_info import RankInfo
from distrl.learner.hardware import own_device


class RankCoordinator:
    """A learner that is alone is a team of one."""

    def __init__(self, place: RankInfo, ranks: Ranks, stop: StopRequest) -> None:
        self.place, self.ranks = place, ranks
        self.is_first = place.rank == 0  # it alone keeps the run's directory
        self.signal: int | None = None  # that all have agreed to stop for
        self._stop = stop

    def must_stop(self) -> bool:
        """Whether any rank has had a signal. All must ask together, and get the same answer."""
        heartbeat.beat()
        self.signal = self.signal or max(self.ranks.poll(self._stop.signal or 0))[0] or None
        return self.signal is not None

    def is_signalled(self) -> bool:
        """For this rank alone, once the others no longer wait for it."""
        return self._stop.signal is not None


@contextlib.contextmanager
def joining(place: RankInfo, config: Config, has_local_actors: bool) -> Iterator[Ranks]:
    if place.size == 1:
        yield ALONE
        return
    require_supported(config)
    with _ended_by_ctrl_c():
        device = own_device(config, place, has_local_actors)
        from distrl.compute.group import DistributedRanks

        group = DistributedRanks(device, config.stall_seconds, config.insecure)
    with contextlib.closing(group), group.explaining():
        yield group


@contextlib.contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """Python's own handler would not run until torch returns. There is nothing to save yet."""
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGINT, signal.SIG_DFL) if is_main else None
    try:
        yield
    finally:
        if before is not None:
            signal.signal(signal.SIGINT, before)
