"""Steps an actor's environments in worker processes. Their side of it is `worker_process`.

The arrays are in anonymous shared memory, which the kernel frees with its last user. A socket to each worker
carries the commands and says when they are done.
"""

import contextlib
import itertools
import json
import os
import pickle
import random
import signal
import socket
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from distrl.core import heartbeat
from distrl.core.arguments import encoded
from distrl.core.errors import InputError, error_from
from distrl.core.machine import memory_file
from distrl.core.processes import Child, allow_open_files
from distrl.core.spaces import Actions, DiscreteActions, NestedActions
from distrl.core.specs import MASK, Arrays, ArraySpec, take
from distrl.envs.batch import BatchReset, BatchStep, EnvBatch
from distrl.envs.calls import CallError, EnvCall
from distrl.envs.info import InfoSums
from distrl.envs.reader import StepReader
from distrl.envs.results import StepError
from distrl.envs.script_envs import EnvRecipe
from distrl.envs.worker_process import CALL, DONE, INFO, RESET, SHOW_STACK, STEP, WorkerJob

HAS_WORKERS = sys.platform == "linux"  # elsewhere a fork is unsafe, or there is none

_CLOSING_SECONDS, _CLOSING_SECONDS_AFTER_FAILURE = 10.0, 1.0


def shares(count: int, parts: int) -> list[range]:
    """Splits `range(count)` into `parts` consecutive ranges, as even as possible."""
    return [range(*ends) for ends in itertools.pairwise(count * part // parts for part in range(parts + 1))]


class WorkerPool:
    """`count` processes that share the environments `indices`, seeded from this process's generator."""

    def __init__(
        self,
        recipe: EnvRecipe,
        indices: range,
        count: int,
        reader: StepReader,
        actions: Actions,
        stall_seconds: float,
        directory: str = os.curdir,
    ) -> None:
        if sys.platform != "linux":
            raise InputError("env_workers needs Linux. Set env_workers=0, and raise actors.")
        allow_open_files()
        columns = _step_columns(reader)
        action_names = _add_action_columns(actions, "action", columns)
        own_ends, their_ends = zip(*(socket.socketpair() for _ in range(count)), strict=True)
        with contextlib.ExitStack() as handed_over:
            memory, job_file = (handed_over.enter_context(open(memory_file(), "w+b")) for _ in range(2))
            self._job = job = WorkerJob(
                recipe=recipe,
                directory=directory,
                reader=reader,
                first_index=indices.start,
                global_seed=random.getrandbits(31),
                shares=shares(len(indices), count),
                memory=memory.fileno(),
                columns=columns,
                actions=action_names,
            )
            self._shared = job.map_arrays()
            pickle.dump(job, job_file)
            job_file.seek(0)
            sockets = [handed_over.enter_context(end).fileno() for end in their_ends]
            files = [job_file.fileno(), *sockets]
            self._child = Child("distrl.envs.worker_process", [*map(str, files)], pipes=[job.memory, *files])
        self._workers = [
            _Worker(end, share, indices, stall_seconds)
            for end, share in zip(own_ends, job.shares, strict=True)
        ]

    def batches(self, count: int) -> list[tuple[EnvBatch, range]]:
        """Splits the workers into `count` independent batches, each with its range of environments."""
        batches: list[tuple[EnvBatch, range]] = []
        for group in shares(len(self._workers), count):
            workers = self._workers[group.start : group.stop]
            envs = range(workers[0].share.start, workers[-1].share.stop)
            batches.append((WorkerBatch(workers, take(self._shared, self._job.slots(envs)), self._job), envs))
        return batches

    def close(self) -> None:
        """Each worker closes its environments, and an error in that is raised here."""
        has_failed = any(worker.has_failed for worker in self._workers)
        with contextlib.ExitStack() as sockets:
            try:
                if has_failed:
                    self._child.terminate()
                for worker in self._workers:
                    sockets.enter_context(worker.socket).shutdown(socket.SHUT_WR)
            finally:
                self._child.stop(_CLOSING_SECONDS_AFTER_FAILURE if has_failed else _CLOSING_SECONDS)
            for worker in () if has_failed else self._workers:
                worker.raise_last_error()


class WorkerBatch(EnvBatch):
    """The environments of some workers, as one batch."""

    def __init__(self, workers: Sequence["_Worker"], shared: Arrays, job: WorkerJob) -> None:
        self._workers, self._shared = workers, shared
        self._reader, self._action_names = job.reader, job.actions

    def reset(self, first_seed: int) -> BatchReset:
        for worker in self._workers:
            worker.send(RESET + (first_seed + worker.share.start - self._workers[0].share.start).to_bytes(8))
        _wait_for(self._workers)
        return self._observe()

    def send(self, actions: Any) -> None:
        for name, values in _named_leaves(self._action_names, actions):
            self._shared[name][...] = values
        for worker in self._workers:
            worker.send(STEP)

    def receive(self) -> BatchStep:
        # The last to start is likely the last to end, and then this process sleeps only once.
        _wait_for(reversed(self._workers))
        shared, reader = self._shared, self._reader
        reward, terminated, truncated, valid = (
            shared[name].copy() for name in ("reward", "terminated", "truncated", "valid")
        )
        (ended,) = (terminated | truncated).nonzero()
        final_obs = (
            {name: shared[f"final_{name}"][ended] for name in reader.batch_columns} if len(ended) else None
        )
        signals = {name: shared[name].copy() for name in reader.signal_keys}
        start, success = self._observe(), shared["success"].copy() if len(ended) else None
        return BatchStep(*start, reward, terminated, truncated, valid, final_obs, signals, False, success)

    def call(self, call: EnvCall) -> None:
        text = json.dumps(encoded([call.method, list(call.args), dict(call.kwargs)])).encode()
        for worker in self._workers:
            worker.send(CALL + len(text).to_bytes(8) + text)
        for report in filter(None, _wait_for(self._workers)):
            raise CallError(report["call_error"])

    def drain_info(self, info: InfoSums, final_info: InfoSums) -> None:
        for worker in self._workers:
            worker.send(INFO)
        for report in _wait_for(self._workers):
            for into, (drained, overflowed) in zip((info, final_info), report["sums"], strict=True):
                into.merge(drained, overflowed)

    def close(self) -> None:
        """`WorkerPool.close` ends the workers of all batches."""

    def _observe(self) -> BatchReset:
        shared, reader = self._shared, self._reader
        obs = {name: shared[name].copy() for name in reader.batch_columns}
        obs |= reader.observations.checked(obs)
        return BatchReset(obs, shared[MASK].copy() if reader.masks else None)


class _Worker:
    def __init__(self, end: socket.socket, share: range, indices: range, stall_seconds: float) -> None:
        self.socket, self.share, self.has_failed = end, share, False
        self._name = f"the worker with the env_index {indices[share.start]}"
        self._stall_seconds, self._pid, self._unread = stall_seconds, 0, b""
        # The kernel's timeout costs nothing, where Python's polls before each call.
        limit = struct.pack("ll", *divmod(int(stall_seconds * 1e6), 10**6))
        end.setblocking(True)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)

    def send(self, command: bytes) -> None:
        try:  # noqa: SIM105 (quicker than `suppress`)
            self.socket.sendall(command)
        except ConnectionError:
            pass  # `wait` says why it has gone

    def wait(self) -> dict[str, Any]:
        """Waits until the command is done. Raises what went wrong in the worker."""
        try:
            while True:
                if self._unread.startswith(DONE):
                    self._unread = self._unread[1:]
                    return {}
                if b"\n" not in self._unread:
                    self._unread += self._read()
                    continue
                line, _, self._unread = self._unread.partition(b"\n")
                if "pid" not in (report := json.loads(line)):
                    return self._raise_if_failed(report)
                self._pid = report["pid"]
        except BaseException:
            self.has_failed = True
            raise

    def raise_last_error(self) -> None:
        with contextlib.suppress(OSError):
            self._unread += self.socket.recv(1 << 20, socket.MSG_DONTWAIT)
        for line in self._unread.split(b"\n")[:-1]:
            if "error" in (report := json.loads(line.lstrip(DONE))):
                self._raise_if_failed(report)

    def _read(self) -> bytes:
        try:
            if received := self.socket.recv(4096):
                return received
        except BlockingIOError:
            if self._pid:
                os.kill(self._pid, SHOW_STACK)
            raise StepError(
                f"{self._name} has been in one step for {self._stall_seconds:g} s, and has printed where. If "
                "the environment needs that long, raise stall_seconds"
            ) from None
        except ConnectionError:
            pass
        raise StepError(f"{self._name} has ended")

    def _raise_if_failed(self, report: dict[str, Any]) -> dict[str, Any]:
        if "error" in report:
            raise error_from(report)
        if (status := report.get("status")) is None:
            return report
        if status < 0:
            raise StepError(f"{self._name} was killed by signal {-status} ({signal.strsignal(-status)})")
        raise StepError(f"{self._name} ended with status {status}")


def _wait_for(workers: Iterable[_Worker]) -> list[dict[str, Any]]:
    heartbeat.pause()  # the sockets' timeouts stand in for the watchdog, and can say where a worker hangs
    try:
        return [worker.wait() for worker in workers]
    finally:
        heartbeat.beat()


def _step_columns(reader: StepReader) -> dict[str, ArraySpec]:
    observations = {name: column.spec for name, column in reader.batch_columns.items()}
    return {
        **observations,
        **{f"final_{name}": spec for name, spec in observations.items()},
        **dict.fromkeys(("reward", *reader.signal_keys), ArraySpec((), "float64")),
        **dict.fromkeys(("terminated", "truncated", "valid"), ArraySpec((), "bool")),
        "success": ArraySpec((), "float32"),
        **({MASK: ArraySpec((reader.masks.size,), "bool")} if reader.masks else {}),
    }


def _add_action_columns(space: Actions, name: str, columns: dict[str, ArraySpec]) -> Any:
    """Adds a column for each leaf of the space. Returns their names, nested like the space."""
    if isinstance(space, NestedActions):
        parts = (_add_action_columns(one, f"{name}/{at}", columns) for at, one in enumerate(space.parts))
        return tuple(parts) if space.keys is None else dict(zip(space.keys, parts, strict=True))
    columns[name] = (
        ArraySpec((), "int64") if isinstance(space, DiscreteActions) else ArraySpec(space.shape, space.dtype)
    )
    return name


def _named_leaves(names: Any, actions: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(names, str):
        yield names, actions
    else:
        for key in names if isinstance(names, dict) else range(len(names)):
            yield from _named_leaves(names[key], actions[key])
