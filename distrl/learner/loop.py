"""The learner's loop: take a batch, update, publish, evaluate, report, save."""

import time
from collections.abc import Callable

from distrl.checkpoint.progress import Progress
from distrl.checkpoint.saver import Saver
from distrl.config.schema import Config
from distrl.learner.evaluator import Evaluator
from distrl.learner.pending import PendingUpdates
from distrl.learner.receiver import Receiver
from distrl.learner.reporter import Reporter
from distrl.learner.state import TrainState

_TICK_SECONDS = 0.1  # how long a signal or a lost actor can go unnoticed while the learner waits


def is_over(config: Config, progress: Progress) -> bool:
    return progress.env_steps >= config.steps or progress.reached(config.stop_return)


def is_finished(config: Config, progress: Progress) -> bool:
    return is_over(config, progress) and progress.updates > 0


def learn(
    config: Config,
    state: TrainState,
    pending: PendingUpdates,
    receiver: Receiver,
    evaluator: Evaluator,
    reporter: Reporter,
    saver: Saver | None,
    must_stop: Callable[[], bool],
    wants_stop: Callable[[], bool],
) -> None:
    """The receiver and the saver have threads of their own, and a GPU works on after `update` returns.

    Unlike `must_stop`, `wants_stop` leaves time to evaluate the final policy.
    """
    progress, lap = state.progress, pending.stopwatch.lap
    clock_zero = time.monotonic() - progress.run_seconds

    def may_wait() -> bool:
        lap("wait")
        receiver.note_paused()
        reporter.show()
        if saver:
            saver.save_if_due()
        return not must_stop()

    receiver.publish(state.parameters)
    evaluator.tend(may_wait)
    while not (is_over(config, progress) or wants_stop() or must_stop()):
        batch = receiver.next_batch(_TICK_SECONDS)
        lap("wait")
        if batch:
            lag = progress.version - batch.mean_version
            metrics = state.update(batch.fragment)
            receiver.note_trained(batch)
            progress.note_recent(batch.recent)
            progress.run_seconds = time.monotonic() - clock_zero
            pending.add(metrics, lag)
            lap("update")
            receiver.publish(state.parameters)
            lap("publish")
            del batch  # before the next is merged
        pending.check(receiver.wait_for_device())  # the host stays at most one batch ahead
        lap("update")
        evaluator.tend(may_wait)
        reporter.report()
        if saver:
            saver.save_if_due()
        lap("report")
    if wants_stop():
        evaluator.conclude(may_wait)
