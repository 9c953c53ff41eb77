"""The learner's loop: wait for a batch, update, publish, report."""

import logging
import time
from collections.abc import Callable
from statistics import fmean

from distrl.checkpoint.progress import Progress
from distrl.checkpoint.saver import Saver
from distrl.config.schema import Config
from distrl.core.fragment import Fragment, merge
from distrl.learner.reporter import Reporter
from distrl.learner.server import ActorServer
from distrl.learner.state import TrainState

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1  # how long a signal or a lost actor can go unnoticed while the learner waits
_REMINDER_SECONDS = 30.0


def is_finished(config: Config, progress: Progress) -> bool:
    return progress.env_steps >= config.steps or progress.reached(config.stop_return)


def learn(
    config: Config,
    state: TrainState,
    actors: ActorServer,
    reporter: Reporter,
    saver: Saver | None,
    next_batch: Callable[[float], list[Fragment] | None],
    must_stop: Callable[[], bool],
) -> None:
    progress, lap = state.progress, reporter.stopwatch.lap
    clock_zero = time.monotonic() - progress.run_seconds
    remind_at = time.monotonic() + _REMINDER_SECONDS
    actors.publish(state.parameters, progress.env_steps)
    while not is_finished(config, progress) and not must_stop():
        fragments = next_batch(_TICK_SECONDS)
        lap("wait")
        if fragments:
            lag = fmean(progress.version - fragment.version for fragment in fragments)
            figures = state.update(merge(fragments))
            actors.note_trained()
            lap("update")
            actors.publish(state.parameters, progress.env_steps)
            lap("publish")
            progress.run_seconds = time.monotonic() - clock_zero
            reporter.note_update({**figures, "policy_lag": lag})
            if saver:
                saver.note_update(progress, state.policy_snapshot if state.is_ranked_by_return else None)
            remind_at = time.monotonic() + _REMINDER_SECONDS
        elif time.monotonic() > remind_at:
            log.info(
                "Waiting for fragments from %d connected actors (actors=%d).", actors.size, config.actors
            )
            remind_at = time.monotonic() + _REMINDER_SECONDS
        reporter.report()
        if saver:
            saver.save_if_due()
        lap("report")
