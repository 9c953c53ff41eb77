"""Keeps the actors of this machine running: starts them, ends those that hang, and replaces them."""

import contextlib
import faulthandler
import json
import logging
import os
import pickle
import signal
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from distrl.core import heartbeat
from distrl.core.errors import InputError
from distrl.core.processes import Child, allow_open_files, handle_of, piped

if TYPE_CHECKING:
    from distrl.core.script_code import PickledCode
    from distrl.transport.keys import KeySource

log = logging.getLogger(__name__)

MAX_LOCAL_ACTORS = 256
GRACE_SECONDS = 2.0  # for an actor that has been told to end to close its environments
# A crash loop is this many crashes in a row of actors that had not delivered fragments for this long.
MAX_CRASHES, STABLE_AFTER_SECONDS = 5, 10.0
NO_LEARNER = 3  # the exit status of an actor that finds no learner it can work with
FAILED_AT_START = 4  # the exit status of one that reported an error before its first fragment
DELIVERED, STABLE = b"d", b"s"  # the progress that an actor reports on its launcher's pipe
_FINAL_STATUSES = (0, InputError.exit_status, NO_LEARNER)  # another actor would end the same way
_FIRST_PAUSE_SECONDS = _TICK_SECONDS = 0.1
_STDERR = 2
_BACKSTOP_SECONDS = 5.0


class ActorOptions(NamedTuple):
    learner: str
    keys: "KeySource | None"
    metrics_host: str
    metrics_port: int | None
    patience: float | None = None
    host_actors: int = 1  # how many actors share this host's cores


def require_launchable(count: int, first_metrics_port: int | None) -> None:
    if count > MAX_LOCAL_ACTORS:
        raise InputError(
            f"{count} actors are asked for, but one command starts at most {MAX_LOCAL_ACTORS}. For more, run "
            "`distrl learner` and several `distrl actor` commands."
        )
    if first_metrics_port and first_metrics_port + count > 65536:
        raise InputError(f"{count} metrics ports from {first_metrics_port} go beyond 65535. Start lower.")


def describe_exit(status: int) -> str:
    if status == FAILED_AT_START:
        return "failed before its first fragment"
    with contextlib.suppress(ValueError):
        name = signal.Signals(-status).name
        return f"was killed by {name}" + (", as when memory runs out" if name == "SIGKILL" else "")
    return f"ended with status {status}"


class _LocalActor:
    """An actor process, and the processes that replace it when it crashes."""

    def __init__(self, options: ActorOptions, quiet: bool, code: Sequence["PickledCode"]) -> None:
        self.status: int | None = None  # the exit status of the last process that ended
        self.is_abandoned = self.is_postponed = False
        self.restarts = 0
        self._options, self._quiet, self._code = options, quiet, code
        self._crashes, self._start_at = 0, 0.0
        self._has_delivered = self._is_stable = False
        self._read_end, self._write_end = os.pipe()
        self._child: Child | None = self._start()

    def restart_if_ended(self, any_has_delivered: bool) -> None:
        """Replaces a process that has ended, after a pause that doubles with each crash in a row.

        One that failed at its start is replaced only once some actor has delivered a fragment. Until then, a
        new one would most likely meet the same error.
        """
        if self._child and (status := self._child.exit_status()) is not None:
            self._child.stop()
            self._child, self.status = None, status
            self._read_progress()
            self._crashes, self._is_stable = 1 if self._is_stable else self._crashes + 1, False
            self._start_at = time.monotonic() + _FIRST_PAUSE_SECONDS * 2 ** (self._crashes - 1)
            self.is_abandoned = status in _FINAL_STATUSES or self._crashes >= MAX_CRASHES
            if self.is_abandoned and status not in _FINAL_STATUSES:
                log.error(
                    "Giving up on a local actor that has crashed %d times in a row. The last one %s.",
                    *(self._crashes, describe_exit(status)),
                )
        self.is_postponed = not self._child and self.status == FAILED_AT_START and not any_has_delivered
        if not (self._child or self.is_abandoned or self.is_postponed) and time.monotonic() >= self._start_at:
            log.warning("A local actor %s. Starting another.", describe_exit(self.status or 0))
            self._child = self._start()
            self.restarts += 1

    def has_delivered(self) -> bool:
        if not self._has_delivered:
            self._read_progress()
        return self._has_delivered

    def terminate(self) -> None:
        if self._child:
            self._child.terminate()

    def close(self, grace_seconds: float) -> None:
        if self._child:
            self._child.stop(grace_seconds)
        os.close(self._read_end)
        os.close(self._write_end)

    def _start(self) -> Child:
        options, pipes, code_pipe = self._options, [self._write_end], None
        with contextlib.ExitStack() as closing:
            if self._code:
                pipes.append(closing.enter_context(piped(pickle.dumps(self._code))))
                code_pipe = handle_of(pipes[1])
            if isinstance(options.keys, bytes):  # any user can read a command line
                pipes.append(closing.enter_context(piped(options.keys)))
                options = options._replace(keys=handle_of(pipes[-1]))
            arguments = json.dumps([options, self._quiet, handle_of(pipes[0]), code_pipe])
            return Child("distrl.actor.process", [arguments], pipes=pipes)

    def _read_progress(self) -> None:
        os.write(self._write_end, b"0")  # so that the read never waits
        progress = os.read(self._read_end, 64)
        self._has_delivered |= DELIVERED in progress
        self._is_stable |= STABLE in progress


class Launcher:
    def __init__(self) -> None:
        self._actors: list[_LocalActor] = []
        self._checked_at = 0.0
        self.restarts = 0
        self.last_statuses: list[int] = []  # the last exit status of each actor that has ended once
        self.final_statuses: list[int] = []  # the same, for those that will not be restarted

    def start(
        self, count: int, options: ActorOptions, quiet: bool, code: Sequence["PickledCode"] = ()
    ) -> None:
        """Starts `count` actors on consecutive metrics ports. `quiet` ones leave logging to the learner."""
        first_port = options.metrics_port
        require_launchable(count, first_port)
        allow_open_files()
        for index in range(count):
            own = options._replace(metrics_port=first_port and first_port + index)
            self._actors.append(_LocalActor(own, quiet, code))

    def supervise(self) -> None:
        """Replaces the actors that have crashed. Call it often."""
        if time.monotonic() - self._checked_at >= _TICK_SECONDS:
            self._checked_at = time.monotonic()
            any_has_delivered = any(actor.has_delivered() for actor in self._actors)
            for actor in self._actors:
                actor.restart_if_ended(any_has_delivered)
            is_over = all(actor.is_abandoned or actor.is_postponed for actor in self._actors)
            self.restarts = sum(actor.restarts for actor in self._actors)
            ended = {actor: actor.status for actor in self._actors if actor.status is not None}
            self.last_statuses = list(ended.values())
            self.final_statuses = [status for actor, status in ended.items() if actor.is_abandoned or is_over]

    def terminate(self) -> None:
        for actor in self._actors:
            actor.terminate()

    def close(self, grace_seconds: float = 0.0) -> None:
        deadline = time.monotonic() + grace_seconds
        while self._actors:
            self._actors.pop().close(max(0.0, deadline - time.monotonic()))


def run_group(count: int, options: ActorOptions) -> int:
    """Runs actors until one learns that the run is over, or none is left. Returns an exit status."""
    with contextlib.closing(Launcher()) as launcher:
        try:
            launcher.start(count, options._replace(host_actors=count), quiet=False)
            while 0 not in launcher.final_statuses and len(launcher.final_statuses) < count:
                time.sleep(_TICK_SECONDS)
                launcher.supervise()
            if 0 in launcher.final_statuses:
                launcher.close(GRACE_SECONDS)
        finally:
            launcher.terminate()
            launcher.close(GRACE_SECONDS)
    statuses = launcher.final_statuses
    return InputError.exit_status if InputError.exit_status in statuses else int(any(statuses))


class Watchdog:
    """A thread that ends its actor, with a traceback, if a step hangs. The launcher then replaces it."""

    def __init__(self, stall_seconds: float) -> None:
        self._limit = stall_seconds
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while heartbeat.silent_seconds() < self._limit:
            # Native code that hangs with the GIL stops this thread too, but not faulthandler's.
            faulthandler.dump_traceback_later(self._limit + _BACKSTOP_SECONDS, exit=True, file=_STDERR)
            if self._closed.wait(1.0):
                faulthandler.cancel_dump_traceback_later()
                return
        log.error(
            "An actor has been in one step for %g s, and ends so that it can be replaced. If the environment "
            "needs that long, raise stall_seconds. It is here:",
            self._limit,
        )
        faulthandler.dump_traceback(_STDERR)
        os._exit(1)
