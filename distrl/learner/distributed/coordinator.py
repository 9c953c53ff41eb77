"""Connects the learner ranks, gives them rank 0's starting point, and lets them agree on when to stop."""

import contextlib
import json
import signal
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrl.checkpoint.file import SECTIONS, Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.config.schema import Config, experiment_keys
from distrl.config.sources import UserConfig, flattened
from distrl.config.validation import validate
from distrl.core import heartbeat
from distrl.core.errors import InputError
from distrl.core.interrupts import StopRequest
from distrl.core.parameters import prefixed, section
from distrl.core.ranks import ALONE, Ranks
from distrl.core.spaces import Spaces
from distrl.core.specs import Array, Arrays
from distrl.learner.distributed.rank_info import RankInfo
from distrl.learner.hardware import choose_rank_device
from distrl.learner.resuming import ResumePoint
from distrl.transport.wire import PROTOCOL_VERSION

# What each rank sets for itself. Every other key is rank 0's.
_OWN_KEYS = (
    *("device", "learner_threads", "compile", "listen", "keys", "insecure"),
    *("metrics_host", "metrics_port", "actor_metrics_port"),
    # Rank 0 is not authenticated, and this rank's actors would run whatever these name.
    *("env", "env_args", "wrappers", "algorithm", "eval_opponent"),
)


class RankCoordinator:
    """This learner's view of all ranks. A single learner is rank 0 of one."""

    def __init__(self, rank_info: RankInfo, ranks: Ranks, stop: StopRequest) -> None:
        self.rank_info, self.ranks = rank_info, ranks
        self.is_first = rank_info.rank == 0  # only rank 0 writes to the run's directory
        self.signal: int | None = None  # that all have agreed to stop for
        self._stop = stop

    def must_stop(self) -> bool:
        """Whether any rank has had a signal. All must ask together, and get the same answer."""
        heartbeat.beat()
        self.signal = self.signal or max(self.ranks.gather_ints(self._stop.signal or 0))[0] or None
        return self.signal is not None

    def is_signalled(self) -> bool:
        """Whether this rank has had a signal. It is for when the others no longer wait for this one."""
        return self._stop.signal is not None


@contextlib.contextmanager
def connecting_ranks(rank_info: RankInfo, config: Config, has_local_actors: bool) -> Iterator[Ranks]:
    if rank_info.size == 1:
        yield ALONE
        return
    require_supported(config)
    with _ended_by_ctrl_c():
        device = choose_rank_device(config, rank_info, has_local_actors)
        from distrl.compute.group import DistributedRanks

        group = DistributedRanks(device, config.stall_seconds, config.insecure)
    with contextlib.closing(group), group.sharing_failures():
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


def require_supported(config: Config) -> None:
    for key in ("deterministic", "record"):
        if getattr(config, key):
            raise InputError(f"{key} needs a single learner. Remove it, or start one rank.")


def require_same_experiment(ranks: Ranks, given: UserConfig, spaces: Spaces) -> None:
    if ranks.size == 1:
        return
    own = {
        **experiment_keys(flattened(given.keys)),
        "distrl's protocol": PROTOCOL_VERSION,
        "the environment's spaces": str(spaces),
    }
    first, *others = (json.loads(one["json"].tobytes()) for one in ranks.gather({"json": _as_json(own)}))
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise InputError(
                    f"The learner ranks differ in {key}: {first.get(key, 'not set')} on rank 0, "
                    f"{other.get(key, 'not set')} on rank {rank}. Start all with the same command."
                )


def broadcast_start(ranks: Ranks, start: ResumePoint) -> ResumePoint:
    """Rank 0's config with this rank's own keys, and rank 0's spaces and checkpoint."""
    if ranks.size == 1:
        return start
    config, spaces, stored = start

    def pack() -> Arrays:
        arrays = {
            "json": _as_json([config.plain(), spaces.model_dump(), stored and stored.progress.model_dump()])
        }
        for name in SECTIONS if stored else ():
            arrays |= prefixed(name, getattr(stored, name))
        return arrays

    arrays = ranks.from_rank_zero(pack)
    if not ranks.rank:
        return start
    keys, described, progress = json.loads(arrays["json"].tobytes())
    keys |= {key: value for key, value in config.plain().items() if key in _OWN_KEYS}
    config = validate(UserConfig(keys, "Rank 0's config"))
    require_supported(config)
    spaces = Spaces.model_validate(described)
    sections: dict[str, Any] = {name: section(name, arrays) for name in SECTIONS}
    if progress is None:
        return ResumePoint(config, spaces, None)
    stored = Checkpoint(config, spaces, Progress.model_validate(progress), **sections, path=None)
    return ResumePoint(config, spaces, stored)


def _as_json(value: Any) -> Array:
    return np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)
