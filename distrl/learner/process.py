"""The learner process behind `distrl.start`: `python -m distrl.learner.process PIPES`.

It reads a pickled `LearnerJob` from its parent's pipe, and from then on both send JSON, one object a line:

parent                    learner
          <------------   started   the directory, and the calls so far
          <------------   row, log
reply ----------------->              to each row, if `distrl.train` follows the run
call, save, policy ---->
          <------------   answer    with an error, if the order has failed
stop, interrupt ------->
          <------------   ended     the summary, or the error
"""

import gc
import json
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from distrl.agent.code_digest import parents_facts
from distrl.checkpoint.call_history import StoredCall
from distrl.core.consent import give_consent
from distrl.core.errors import DistrlError, RunError, error_fields
from distrl.core.processes import exit_with_parent, inherited
from distrl.core.script_code import receive_from_parent
from distrl.learner.api import train_until_stopped
from distrl.learner.job import LearnerJob
from distrl.learner.reporter import Callback
from distrl.learner.steering import Order, Orders, Steering


class ParentPipe(logging.Handler):
    """Sends the run's rows and log to the parent, and passes the parent's orders to the learner."""

    def __init__(self, events: IO[str], is_followed: bool) -> None:
        super().__init__()
        self._is_followed, self._replies = is_followed, threading.Semaphore(0)
        self.callback, self.orders = Callback(self._send_row), Orders(self._note_open)
        self._events, self._sending = events, threading.Lock()
        self._steering: Steering | None = None

    def send(self, kind: str, **fields: Any) -> None:
        line = json.dumps({"kind": kind, **fields})
        with self._sending:
            print(line, file=self._events, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", name=record.name, level=record.levelno, text=record.getMessage())

    def read_orders(self, pipe: IO[str]) -> None:
        for order in map(json.loads, pipe):
            if order["kind"] == "stop":
                self.callback.returned_true = True
            elif order["kind"] == "reply":
                self.callback.returned_true |= order["stops"]
                self.callback.error = RunError("The callback has failed.") if order["has_failed"] else None
                self._replies.release()
            elif order["kind"] == "interrupt":
                self._is_followed = False
                signal.raise_signal(signal.SIGTERM)
                self._replies.release()
            else:
                self.orders.waiting.put(Order(_action(order), self._answer, order["kind"] == "call"))

    def _note_open(self, steering: Steering) -> None:
        self._steering = steering
        self.send("started", **self._state())

    def _answer(self, error: DistrlError | None) -> None:
        self.send("answer", error=error and error_fields(error), **self._state())

    def _state(self) -> dict[str, Any]:
        assert self._steering
        return {"dir": str(self._steering.dir), "calls": self._steering.progress.calls.model_dump()}

    def _send_row(self, row: dict[str, Any]) -> None:
        assert self._steering
        progress = self._steering.progress
        self.send("row", row=row, calls=progress.calls.count, measured_calls=progress.measured_calls)
        if self._is_followed:
            self._replies.acquire()


def _action(order: dict[str, Any]) -> Callable[[Steering], object]:
    if order["kind"] == "call":
        return lambda steering: steering.call(StoredCall.model_validate(order["call"]))
    if order["kind"] == "save":
        return lambda steering: steering.save(order["name"])
    return lambda steering: steering.write_policy(Path(order["path"]))


def main(job_pipe: int, orders_pipe: int, events_pipe: int) -> None:
    exit_with_parent()
    signal.signal(signal.SIGTERM, lambda *_: None)  # one that comes as the run ends must not hide its result
    with open(inherited(job_pipe), "rb") as pipe:
        job: LearnerJob = pickle.load(pipe)
    # Beside the parent's work and other runs, threads that spin while they wait slow an update tenfold.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    receive_from_parent(job.code)
    parents_facts.append(job.facts)
    give_consent(job.allowed_names)
    with open(inherited(events_pipe), "w") as events:
        parent, logger = ParentPipe(events, job.is_followed), logging.getLogger("distrl")
        logger.addHandler(parent)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        orders = open(inherited(orders_pipe))  # noqa: SIM115 (closing it would wait for the thread)
        threading.Thread(target=parent.read_orders, args=(orders,), name="orders", daemon=True).start()
        started = time.monotonic() - (time.time() - job.began_at)
        try:
            run, number = train_until_stopped(job.given, parent.callback, started, parent.orders)
            parent.send("ended", dir=str(run.dir), summary=run.summary, signal=number)
        except DistrlError as error:
            parent.send("ended", error=error_fields(error))
        except Exception:
            parent.send(
                "ended", error=error_fields(RunError(f"The learner failed.\n{traceback.format_exc()}"))
            )
        finally:
            logger.removeHandler(parent)
    gc.freeze()  # skips the slow garbage collection at exit


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
