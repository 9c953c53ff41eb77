"""Counts the steps, times and failures that actors send to the learner."""

import logging
import threading

from distrl.core.fragment import Fragment
from distrl.core.printing import ThrottledWarnings
from distrl.envs.info import MAX_INFO_NAMES, MAX_NAME_LENGTH, InfoSums, drain_means
from distrl.telemetry.catalog import ACTOR_PHASES, MetricValues, labelled
from distrl.transport.messages import Delivery

log = logging.getLogger(__name__)

_REMEMBERED_FAILURES = 100


class IngestStats:
    """The receiver's thread and the training thread both use it."""

    def __init__(self) -> None:
        self.first_failure: str | None = None
        self._lock = threading.Lock()
        self.refusals = ThrottledWarnings(log)
        self._received_steps = self._trained_steps = self._failures = 0
        self._transit_seconds = 0.0
        self._discarded_steps: dict[str, float] = {"stale": 0, "run_ended": 0}
        self._seconds = dict.fromkeys(ACTOR_PHASES, 0.0)
        self._info, self._final_info = InfoSums(), InfoSums()
        self._info_overflow_logged = False
        self._shown_failures: list[tuple[str, ...]] = []

    def note_delivery(self, delivery: Delivery, transit_seconds: float) -> None:
        steps = delivery.fragment.steps
        with self._lock:
            self._received_steps += steps
            self._transit_seconds += transit_seconds
            for phase in self._seconds:
                self._seconds[phase] += delivery.seconds.get(phase, 0.0)
            self._info.merge(delivery.info, delivery.info_overflowed)
            self._final_info.merge(delivery.final_info, False)
        if (self._info.overflowed or self._final_info.overflowed) and not self._info_overflow_logged:
            self._info_overflow_logged = True
            log.warning(
                "Only the first %d names in the environment's info, of up to %d printable characters, "
                "become metrics.",
                *(MAX_INFO_NAMES, MAX_NAME_LENGTH),
            )

    def note_trained(self, steps: int) -> None:
        """Until this call, the steps of a batch count as queued."""
        with self._lock:
            self._trained_steps += steps

    def discard_stale(self, fragments: list[Fragment]) -> None:
        with self._lock:
            self._discarded_steps["stale"] += sum(fragment.steps for fragment in fragments)

    def discard_queued(self) -> None:
        with self._lock:
            self._discarded_steps["run_ended"] += self._queued_steps()

    def note_failure(self, actor: str, text: str) -> None:
        """A traceback is shown once, however many actors meet it and whatever values its message holds."""
        self._failures += 1
        self.first_failure = self.first_failure or f"{actor}: {text}"
        location = tuple(line for line in text.splitlines() if line.startswith('  File "')) or (text,)
        if location in self._shown_failures:
            if self._received_steps:  # until then it is the run's error, and not this actor's
                log.warning("%s stopped on the same error.", actor)
        else:
            self._shown_failures = [*self._shown_failures[-_REMEMBERED_FAILURES:], location]
            log.error("%s stopped. %s", actor, text)

    def info_means(self) -> MetricValues:
        """Over the steps received since the last call."""
        with self._lock:
            by_step, by_episode = drain_means(self._info, self._final_info)
        return labelled("env_info", by_step) | labelled("env_final_info", by_episode)

    def metric_values(self) -> MetricValues:
        with self._lock:
            return {
                "received_steps": self._received_steps,
                "trained_steps": self._trained_steps,
                "queued_steps": self._queued_steps(),
                "transit_seconds": self._transit_seconds,
                "actor_failures": self._failures,
                **labelled("discarded_steps", self._discarded_steps),
                **labelled("fleet_phase_seconds", self._seconds),
            }

    def _queued_steps(self) -> float:
        return self._received_steps - self._trained_steps - sum(self._discarded_steps.values())
