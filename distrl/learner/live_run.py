"""The handle that `distrl.start` returns, for a run whose learner is a child process.

A learner on a thread would share the GIL, torch's generator and any batched simulator with the caller's code.
"""

import json
import logging
import os
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from distrl.actor.launcher import GRACE_SECONDS, describe_exit
from distrl.checkpoint.call_history import NO_CALLS, CallHistory, StoredCall
from distrl.checkpoint.directory import RunDirectory, require_checkpoint_name
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import DistrlError, InputError, RunError, error_from
from distrl.core.processes import Child, handle_of, piped
from distrl.learner.outcome import Run
from distrl.learner.shutdown import SHUTDOWN
from distrl.telemetry.notebook import LiveTable

if TYPE_CHECKING:
    from distrl.agent.multi_policy import MultiPolicy
    from distrl.agent.policy import Policy
    from distrl.learner.reporter import Callback

log = logging.getLogger(__name__)

MAX_WAITING_ROWS = 2000
_TICK_SECONDS = 0.1  # on Windows, Ctrl-C does not end a wait
_EPISODE_MEANS = ("success_rate", "mean_return", "mean_episode_length")
_FINAL_INFO = "env_final_info/"

Row = dict[str, Any]


class LiveRun:
    """A run that trains in the background, as `distrl.start` returns it.

    Iterating over it gives each row of metrics as a dict, and ends when the run does. Leaving its `with`
    block stops and saves the run, and so does the end of the program. If the run fails, its `RunError` is
    raised by the iteration, by `call`, `wait` and `stop`, or else at the end of the block.

    Attributes:
        summary: The contents of `summary.json` once the run has ended without an error, and else None.
    """

    _dir: Path  # as the learner names it
    summary: dict[str, Any] | None

    def __init__(self, job: bytes) -> None:
        self.summary = None
        self._home = Path.cwd()  # the learner's working directory
        self._changed, self._ordering = threading.Condition(), threading.RLock()
        self._rows: deque[tuple[Row, int, int]] = deque(maxlen=MAX_WAITING_ROWS)
        self._calls, self._table = NO_CALLS, LiveTable()
        self._answer: Row = {}
        self._sent = self._answered = self._dropped_rows = 0
        self._error: DistrlError | None = None
        self._has_started = self._has_ended = self._is_stopping = False
        self._has_raised = self._has_skipped = False
        with ExitStack() as childs_ends:
            (their_orders, orders), (events, their_events) = os.pipe(), os.pipe()
            for end in (their_orders, their_events):
                childs_ends.callback(os.close, end)
            pipes = [childs_ends.enter_context(piped(job)), their_orders, their_events]
            self._child = Child("distrl.learner.process", [str(handle_of(one)) for one in pipes], pipes=pipes)
        self._order_pipe = open(orders, "wb")  # noqa: SIM115 (`_read_events` closes it)
        SHUTDOWN.add(self._ask_to_end, self._interrupt)
        self._reader = threading.Thread(target=self._read_events, args=(events,), name="run", daemon=True)
        self._reader.start()
        self._wait_for(lambda: self._has_started)
        if not self._has_started:
            self._raise_failure()

    @property
    def dir(self) -> Path:
        """The run's directory, which `distrl.load_policy` and `distrl eval` take."""
        return self._dir if Path.cwd() == self._home else self._home / self._dir

    def __fspath__(self) -> str:
        return str(self.dir)

    @property
    def is_running(self) -> bool:
        """False once the run has ended. Rows may still be waiting."""
        return not self._has_ended

    @property
    def calls(self) -> list[tuple[str, tuple[Any, ...], dict[str, Any]]]:
        """Each call so far as `(method, args, kwargs)`, including those from before the run resumed."""
        return [(one.method, tuple(one.args), dict(one.kwargs)) for one in self._calls.replay()]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        with self._stopping_on_ctrl_c(), self._changed:
            while not (self._rows or self._has_ended):
                self._changed.wait(_TICK_SECONDS)
            dropped, self._dropped_rows = self._dropped_rows, 0
            found = self._rows.popleft() if self._rows else None
        if dropped and not self._has_skipped:
            self._has_skipped = True
            log.warning(
                "The loop is over %d rows behind its run, and skips the oldest. metrics.jsonl has them all.",
                MAX_WAITING_ROWS,
            )
        if found:
            return _of_current_task(*found, self._calls.count)
        self._raise_failure()
        raise StopIteration

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> bool:
        """Call a method of every environment, also of actors that join later and after the run resumes.

        Episodes that are under way go on. Until enough new ones have ended, the rows have None for
        `success_rate`, `mean_return`, `mean_episode_length` and each `env_final_info`.

        Args:
            method: A public method of the environment or of one of its wrappers.
            *args: Plain data, such as numbers, text and NumPy arrays, alone or in lists and dicts.
            **kwargs: The same, by name.

        Returns:
            True once the call is saved with the run, and False if the run had ended. The method's own result
            is not returned.

        Raises:
            InputError: The method's name or an argument cannot be used.
            RunError: The environment lacks the method, or it has raised an exception. The run goes on.
        """
        if self._order("call", call=StoredCall.of(method, args, kwargs).model_dump()):
            return True
        self._raise_failure()
        log.warning("The run has ended, so %s was not called.", method)
        return False

    def save(self, name: str) -> None:
        """Save the current state as a checkpoint that is kept, in place of an earlier one of that name.

        Args:
            name: What `distrl.load_policy` takes as `checkpoint`, such as "level-1".
        """
        if not self._order("save", name=require_checkpoint_name(name)):
            directory = RunDirectory(self.dir)
            try:
                directory.save_named(name, directory.latest())
            except OSError as error:
                raise RunError(f"The checkpoint '{name}' was not saved: {error}.") from None

    def policy(self, *, stochastic: bool = False, seed: int | None = None) -> "Policy | MultiPolicy":
        """A copy of the current policy, which further training does not change.

        Args:
            stochastic: Sample actions as in training. By default the policy takes its best action.
            seed: Fixes the draws of a stochastic policy.
        """
        from distrl.agent.multi_policy import loaded

        with tempfile.TemporaryDirectory() as folder:
            if self._order("policy", path=str(path := Path(folder, "policy.safetensors"))):
                checkpoint = replace(Checkpoint.read(path), path=None)
            else:
                checkpoint = RunDirectory(self.dir).latest()
        return loaded(checkpoint, None, stochastic, seed)

    def wait(self, timeout: float | None = None) -> Run:
        """Wait for the run to end, and return what `distrl.train` would.

        Raises:
            TimeoutError: The run has not ended after `timeout` seconds. It goes on.
        """
        if not self._wait_for(lambda: False, timeout):
            raise TimeoutError(f"The run in {self.dir} has not ended after {timeout:g} s.")
        self._raise_failure()
        assert self.summary is not None
        return Run(self.dir, self.summary)

    def stop(self) -> Run:
        """Stop and save the run, unless it has ended already, and return what `distrl.train` would."""
        self._send("stop")
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None and not self._has_raised:
            self.stop()
        else:
            self._interrupt()

    def __repr__(self) -> str:
        ended = self.summary["status"] if self.summary else "failed"
        return f"<LiveRun in {self.dir}: {'training' if self.is_running else ended}>"

    def _repr_html_(self) -> str:
        return self._table.contents()["text/html"]

    def _follow(self, callback: "Callback | None") -> Run:
        """Gives each row to the callback in this thread, as if the learner were here."""
        with self:
            for row in self:
                if callback:
                    callback.write(row)
                has_failed = bool(callback and callback.error is not None)
                self._send("reply", stops=bool(callback and callback.returned_true), has_failed=has_failed)
            return self.wait()

    def _order(self, kind: str, **fields: Any) -> bool:
        """Waits until the learner has carried it out. Returns False if the run has ended first."""
        with self._ordering:
            self._sent = number = self._sent + 1
            self._send(kind, **fields)
            self._wait_for(lambda: self._answered >= number)
            if self._answered < number:
                return False
            if error := self._answer["error"]:
                raise error_from(error)
            return True

    def _send(self, kind: str, **fields: Any) -> None:
        with suppress(OSError, ValueError):  # the learner has ended, and `_read_events` says how
            self._order_pipe.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")
            self._order_pipe.flush()

    def _wait_for(self, is_met: Callable[[], bool], timeout: float | None = None) -> bool:
        """Also returns True once the run has ended."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._stopping_on_ctrl_c(), self._changed:
            while not (is_met() or self._has_ended):
                if deadline is not None and time.monotonic() >= deadline:
                    return False
                self._changed.wait(_TICK_SECONDS)
        return True

    @contextmanager
    def _stopping_on_ctrl_c(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._interrupt()
            raise
        SHUTDOWN.restore_signals()

    def _interrupt(self) -> None:
        """Saves the run without a last evaluation. A second Ctrl-C ends it at once."""
        try:
            self._ask_to_end()
            self._reader.join()
        finally:
            self._child.kill()
        SHUTDOWN.restore_signals()
        if self._error and self._has_started and not self._has_raised:
            self._has_raised = True
            log.error("%s", self._error)

    def _ask_to_end(self) -> None:
        self._is_stopping = True
        if self._has_started:
            self._send("interrupt")
        else:  # there is nothing to save yet
            self._child.kill()

    def _raise_failure(self) -> None:
        if self._error:
            self._has_raised = True
            raise self._error

    def _read_events(self, pipe: int) -> None:
        """The body of the handle's thread. It always reads, so that a slow caller never holds up the run."""
        end: Row = {}
        try:
            with open(pipe) as events:
                for event in map(json.loads, (line for line in events if line.endswith("\n"))):
                    if event["kind"] == "ended":
                        end = event
                        break
                    self._note(event)
        finally:
            self._child.stop(GRACE_SECONDS)
            with suppress(OSError):
                self._order_pipe.close()
            self._note_end(end)
            if self.summary:
                self._table.finish(self._dir, self.summary)
            elif self._error:
                self._table.fail(self._error)
            SHUTDOWN.remove(self._ask_to_end)
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def _note(self, event: Row) -> None:
        if event["kind"] == "log":
            logging.getLogger(event["name"]).log(event["level"], "%s", event["text"])
            return
        if event["kind"] == "row":
            self._table.update(self._dir, event["row"])
        with self._changed:
            if event["kind"] == "row":
                self._dropped_rows += len(self._rows) == self._rows.maxlen
                self._rows.append((event["row"], event["calls"], event["measured_calls"]))
            else:
                self._dir, self._calls = Path(event["dir"]), CallHistory.model_validate(event["calls"])
                self._has_started, self._answer = True, event
                self._answered += event["kind"] == "answer"
            self._changed.notify_all()

    def _note_end(self, end: Row) -> None:
        resuming = "The same call resumes the run from its last checkpoint."
        if not end:
            self._error = RunError(f"The learner {describe_exit(self._child.exit_status() or 0)}. {resuming}")
        elif "error" in end:
            self._error = error_from(end["error"])
        else:
            self._dir, self.summary = Path(end["dir"]), end["summary"]
            if not self._has_started:  # it had finished before
                self._has_started = True
                with suppress(InputError):  # the learner has resumed past a damaged file
                    self._calls = RunDirectory(self.dir).latest().progress.calls
            if end["signal"] and not self._is_stopping:
                self._error = RunError(f"The learner got {signal.Signals(end['signal']).name}. {resuming}")


def _of_current_task(row: Row, calls: int, measured_calls: int, current_calls: int) -> Row:
    """Leaves out the figures of episodes from before the last call, on which a curriculum would act again."""
    if calls < current_calls:
        row = {name: value for name, value in row.items() if not name.startswith("eval_")}
    if measured_calls >= current_calls:
        return row
    return row | dict.fromkeys([*_EPISODE_MEANS, *(name for name in row if name.startswith(_FINAL_INFO))])
