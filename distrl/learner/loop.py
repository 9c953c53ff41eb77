"""The learner's main loop: take a batch, update, publish, evaluate, report, save."""

import time
from collections.abc import Callable

from distrl.config.schema import Config
from distrl.learner.evaluator import Evaluator
from distrl.learner.outcome import is_over
from distrl.learner.receiver import Receiver
from distrl.learner.reporter import Reporter
from distrl.learner.resident import ResidentActor
from distrl.learner.state import PendingUpdates, RunState
from distrl.learner.steering import Steering

_TICK_SECONDS = 0.1  # how long a signal or a lost actor can go unnoticed while the learner waits


def learn(
    config: Config,
    state: RunState,
    pending: PendingUpdates,
    receiver: Receiver | ResidentActor,
    evaluator: Evaluator,
    reporter: Reporter,
    save_if_due: Callable[[], None],
    must_stop: Callable[[], bool],
    steering: Steering | None = None,
) -> None:
    """Trains until the run is over or is stopped. Receiving and saving happen on other threads meanwhile."""
    progress, lap = state.progress, pending.stopwatch.lap
    clock_zero = time.monotonic() - progress.run_seconds

    def keep_waiting() -> bool:  # called while training waits for an evaluation
        lap("wait")
        receiver.note_paused()
        reporter.show()
        save_if_due()
        if steering:
            steering.serve(is_evaluating=True)
        return not must_stop()

    receiver.set_calls(progress.calls, first_version=0)
    receiver.publish(state.parameters)
    evaluator.evaluate_if_due(keep_waiting)
    while not (is_over(config, progress) or reporter.wants_stop or must_stop()):
        if steering:
            steering.serve(is_evaluating=False)
            lap("report")
        batch = receiver.next_batch(_TICK_SECONDS)
        lap("wait")
        if batch:
            lag = progress.version - batch.mean_version
            metrics = state.update(batch.fragment)  # a GPU is still working when this returns
            receiver.note_trained(batch)
            progress.note_recent(batch.recent)
            receiver.counter.note_trained(progress)
            progress.run_seconds = time.monotonic() - clock_zero
            pending.add(metrics, lag)
            lap("update")
            receiver.publish(state.parameters)
            lap("publish")
            del batch  # so that the next one can reuse its memory
        pending.check(receiver.wait_for_device())  # the host stays at most one batch ahead
        lap("update")
        evaluator.evaluate_if_due(keep_waiting)
        reporter.report()
        save_if_due()
        lap("report")
    if reporter.wants_stop:
        evaluator.evaluate_final(keep_waiting)
