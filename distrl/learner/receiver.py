"""Serves the actors on a thread of its own, and has the next batch ready while the last one trains."""

import logging
import math
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from distrl.checkpoint.call_history import CallHistory
from distrl.core.fragment import Fragment, merge
from distrl.core.parameters import Parameters
from distrl.core.specs import Array
from distrl.learner.batch import Batch
from distrl.learner.server import ActorServer
from distrl.learner.task_counter import TaskCounter

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1  # between checks for heartbeats and overdue actors, when no message comes
_REMINDER_SECONDS = 30.0
_MIN_POOLED_BYTES = 16 << 20  # the C allocator reuses smaller blocks by itself


class _Publication(NamedTuple):
    parameters: Parameters
    is_finite: Future[bool] | None  # while the weights are on their way from a device


class Receiver:
    """From the first `publish` until `close`, only the receiver's thread uses the socket.

    That thread answers the actors, and takes their fragments once there are enough for a batch. A second one
    merges and uploads the batch, and a third downloads new weights, so that the first is never busy for long.
    """

    def __init__(self, actors: ActorServer, prepare: Callable[[Fragment], Fragment]) -> None:
        self._actors, self._prepare = actors, prepare
        self._serving = threading.Lock()  # held by whoever uses `actors`
        self._changed = threading.Condition(threading.Lock())  # signals a batch, a download or an error
        self._batch: Batch | None = None
        self._has_next_batch = False  # ready, or being prepared
        self._has_more = False  # a further batch has arrived
        self._buffers, self.counter = BufferPool(), TaskCounter()
        self._publications: deque[_Publication] = deque()
        self._downloads = 0  # that have not ended
        self._preparer, self._downloader = ThreadPoolExecutor(1, "batches"), ThreadPoolExecutor(1, "weights")
        self._error: BaseException | None = None
        self._is_closing = False
        self._remind_at = time.monotonic() + _REMINDER_SECONDS
        self._thread = threading.Thread(target=self._run, name="receiver", daemon=True)

    def publish(self, parameters: Parameters) -> None:
        """Queues a version for the actors. If its weights are already on the host, they must be finite."""
        weights, is_finite = parameters.weights, None
        if not weights.is_ready:
            with self._changed:
                self._downloads += 1
            is_finite = self._downloader.submit(lambda: weights.is_finite)
        self._publications.append(_Publication(parameters, is_finite))
        self._remind_at = time.monotonic() + _REMINDER_SECONDS
        if is_finite:
            is_finite.add_done_callback(self._note_download)
        else:
            self._actors.wake()
        if self._thread.ident is None:
            self._thread.start()

    def set_calls(self, calls: CallHistory, first_version: int) -> None:
        """An actor makes these calls before it collects with `first_version`, which is not published yet."""
        self._actors.calls = calls
        self.counter.note_calls(calls.count, first_version)

    def next_batch(self, timeout: float) -> Batch | None:
        self._wait(self._has_batch, timeout)
        self._wait(lambda: not self._is_preparing(), None)  # the health check notices a hung upload
        if (batch := self._batch) is None:
            self._log_if_slow("fragments")
            return None
        with self._changed:
            self._batch, self._has_next_batch, self._actors.prepared_fragments = None, False, 0
            if self._has_more:
                self._actors.wake()
        return batch

    def note_trained(self, batch: Batch) -> None:
        self._actors.stats.note_trained(batch.own_steps)

    def wait_for_device(self) -> int:
        """Waits until the device has ended all updates, or all but one if the next batch is ready.

        Returns how many are left. It also waits for a batch that is being prepared, so that this time does
        not count as waiting for the actors.
        """
        self._wait(lambda: self._downloads <= self._has_batch() and not self._is_preparing(), None)
        return self._downloads

    def note_paused(self) -> None:
        """Call it often while the loop waits for an evaluation. It raises what the thread has raised."""
        self._wait(lambda: True, None)
        self._log_if_slow("an evaluation")

    def close(self) -> None:
        """From here on, the caller's thread may use the socket."""
        self._is_closing = True
        if self._thread.is_alive():
            self._actors.wake()
            self._thread.join()
        self._preparer.shutdown(cancel_futures=True)
        self._downloader.shutdown(wait=False, cancel_futures=True)

    def _run(self) -> None:
        try:
            while not self._is_closing:
                with self._serving:
                    self._serve()
                    self._offer_batch()
                self._actors.wait(_TICK_SECONDS)
        except BaseException as error:
            self._fail(error)

    def _serve(self) -> None:
        """Versions go out in order, each with its credits. After weights that are not finite, none does."""
        has_served = False
        while self._publications:
            parameters, is_finite = self._publications[0]
            if is_finite and not (is_finite.done() and is_finite.result()):
                break
            self._publications.popleft()
            self._actors.publish(parameters)
            has_served = True
        if not has_served:
            self._actors.serve()

    def _offer_batch(self) -> None:
        actors = self._actors
        while actors.has_batch():
            with self._changed:
                self._has_more, self._has_next_batch = self._has_next_batch, True
                if self._has_more:
                    return
            fragments = actors.take()
            actors.prepared_fragments = len(fragments)
            self._preparer.submit(self._fill_slot, fragments)

    def _fill_slot(self, fragments: list[Fragment]) -> None:
        try:
            batch = self.counter.add(self._prepare(merge(fragments, self._buffers.empty)), fragments)
            fragments.clear()
            with self._changed:
                self._batch = batch
                self._changed.notify()
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = error
            self._changed.notify()

    def _has_batch(self) -> bool:
        return self._batch is not None

    def _is_preparing(self) -> bool:
        return self._has_next_batch and self._batch is None

    def _wait(self, is_met: Callable[[], bool], timeout: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error is not None or is_met(), timeout)
        if self._error is not None:
            raise self._error

    def _note_download(self, _: Future[bool]) -> None:
        with self._changed:
            self._downloads -= 1
            self._changed.notify()
        if not self._is_closing:
            self._actors.wake()

    def _log_if_slow(self, awaited: str) -> None:
        with self._serving:  # a receiver that hangs stops the loop too, so that the stall is seen
            if time.monotonic() > self._remind_at:
                self._remind_at = time.monotonic() + _REMINDER_SECONDS
                log.info(
                    "Waiting for %s from %d connected actors (actors=%d).",
                    *(awaited, self._actors.size, self._actors.wanted),
                )


class BufferPool:
    """Large arrays that reuse earlier ones' memory, since fresh pages cost more than the copy into them.

    It suits a few sizes that recur. Memory is free again once no array or tensor refers to it.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Array]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if (size := math.prod(shape) * dtype.itemsize) < _MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        free = self._free[size]
        memory = free.pop() if free else np.empty(size, np.uint8)
        array = np.frombuffer(memory.data, dtype)  # through a memoryview, so that its views refer to it
        weakref.finalize(array, free.append, memory)
        return array.reshape(shape)
