"""The processes of a `WorkerPool`, which read actions from shared arrays and write their steps there.

`python -m distrl.envs.worker_process JOB SOCKET...` forks a worker for each socket, and waits for them all.
The workers share this process's pages, and it imports little more than NumPy and Gymnasium. The user's code
is imported after the fork, so that no worker gets another's connections, threads or random numbers.
"""

import contextlib
import faulthandler
import gc
import json
import mmap
import os
import pickle
import signal
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrl.core.arguments import decoded
from distrl.core.errors import DistrlError, blame_environment, error_fields
from distrl.core.fragment import UNKNOWN_SUCCESS
from distrl.core.interrupts import Terminated, raise_on_sigterm
from distrl.core.script_code import receive_from_parent
from distrl.core.specs import MASK, Arrays, ArraySpec, take
from distrl.envs.agents import AgentBatch
from distrl.envs.calls import CallError, EnvCall
from distrl.envs.info import InfoSums, success_of
from distrl.envs.masks import require_no_mask
from distrl.envs.reader import StepReader
from distrl.envs.results import checked_reset, transposed_steps, unbatched
from distrl.envs.script_envs import EnvRecipe
from distrl.envs.seeding import seeded
from distrl.envs.source import EnvSource

# An actor sends one of these bytes. A seed of 8 bytes follows RESET. A length of 8 bytes follows CALL, and
# then that much JSON. A worker answers with DONE, or with a report, which is a JSON object on one line.
RESET, STEP, CALL, INFO, DONE = b"r", b"s", b"c", b"i", b"."
SHOW_STACK = signal.SIGINT if sys.platform == "win32" else signal.SIGUSR1

_ALIGNMENT = 64
_NUMBERS, _FLAGS = (float, int, np.float64, np.float32), (bool, np.bool_)


@dataclass(frozen=True)
class WorkerJob:
    """What an actor tells its own child, pickled in a file that only the two have. No answer is pickled."""

    recipe: EnvRecipe
    directory: str
    reader: StepReader
    first_index: int
    global_seed: int  # the first worker's, for the generators that `reset` does not seed
    shares: list[range]  # each worker's range of the actor's environments
    memory: int  # the descriptor of the shared arrays
    columns: Mapping[str, ArraySpec]  # the shared arrays, each with a row for each slot
    actions: Any  # the names of the action's columns, nested like its space

    def slots(self, envs: range) -> slice:
        each = len(self.reader.agents) or 1
        return slice(envs.start * each, envs.stop * each)

    def map_arrays(self) -> Arrays:
        """Maps the shared arrays [slot, ...] of all workers. The first call sizes the memory."""
        rows, offsets, size = self.slots(self.shares[-1]).stop, {}, 0
        for name, spec in self.columns.items():
            offsets[name] = size
            size += (rows * spec.nbytes // _ALIGNMENT + 1) * _ALIGNMENT
        os.ftruncate(self.memory, size)
        memory = mmap.mmap(self.memory, size)
        return {
            name: np.ndarray((rows, *shape), dtype, memory, offsets[name])
            for name, (shape, dtype) in self.columns.items()
        }


class _SharedLoopBatch:
    """Does what a `LoopBatch` does, one row at a time.

    A worker often has one environment and wakes with cold caches, where each call of NumPy takes longer than
    many a step. So usual values are written as they are, and the actor checks them for its whole batch.
    """

    def __init__(self, singles: list[Any], reader: StepReader, shared: Arrays, actions: Any) -> None:
        self._singles = singles
        self._reader, self._shared, self._action_names = reader, shared, actions
        self._finals = {name: shared[f"final_{name}"] for name in reader.columns}
        self._outcomes = [shared[name].data for name in ("reward", "terminated", "truncated")]
        self.info, self.final_info = InfoSums(), InfoSums()
        shared["valid"][:] = True

    def reset(self, first_seed: int) -> None:
        for row, env in enumerate(self._singles):
            self._write_observation(row, *checked_reset(env.reset(seed=first_seed + row)))

    def step(self) -> None:
        reader, (rewards, terminations, truncations) = self._reader, self._outcomes
        for row, action in enumerate(unbatched(_copy_actions(self._action_names, self._shared))):
            env = self._singles[row]
            observation, reward, terminated, truncated, info = _checked_step(env.step(action))
            rewards[row], terminations[row], truncations[row] = reward, terminated, truncated
            if info:
                self.info.add_each([info])
                if reader.refuses_late_mask:
                    require_no_mask([info])
            if reader.signal_keys:
                for name, (value,) in reader.listed_signals([info]).items():
                    self._shared[name][row] = value
            if terminated or truncated:
                self.final_info.add_each([info])
                self._shared["success"][row] = success_of(info)
                before = take(self._shared, slice(row, row + 1))
                last = reader.observations.after_step([observation], np.array([terminated]), before)
                for name, finals in self._finals.items():
                    finals[row] = last[name][0]
                observation, info = checked_reset(env.reset(seed=None))
            self._write_observation(row, observation, info)
            if reader.precision.is_on:
                reader.precision.add([observation], int(terminated or truncated))

    def close(self) -> None:
        for env in self._singles:
            env.close()

    def _write_observation(self, row: int, observation: Any, info: Any) -> None:
        self._reader.observations.write(observation, self._shared, row)
        if (masks := self._reader.listed_masks([self._singles[row]], [observation], [info])) is not None:
            self._shared[MASK][row] = masks[0]


class _SharedAgentBatch:
    """Steps an `AgentBatch`, and copies its results to the shared arrays."""

    def __init__(self, singles: list[Any], reader: StepReader, shared: Arrays, actions: Any) -> None:
        self._batch, self._shared, self._action_names = AgentBatch(singles, reader), shared, actions
        self.info, self.final_info = self._batch.info, self._batch.final_info

    def reset(self, first_seed: int) -> None:
        start = self._batch.reset(first_seed)
        self._write(start.obs | {MASK: start.mask})

    def step(self) -> None:
        self._batch.send(_copy_actions(self._action_names, self._shared))
        step = self._batch.receive()
        self._write(step.obs | step.outcome() | {MASK: step.mask})
        if step.final_obs:
            self._shared["success"][...] = UNKNOWN_SUCCESS if step.success is None else step.success
        for name, last in (step.final_obs or {}).items():
            self._shared[f"final_{name}"][step.terminated | step.truncated] = last

    def close(self) -> None:
        self._batch.close()

    def _write(self, columns: dict[str, Any]) -> None:
        for name, values in columns.items():
            if values is not None:
                self._shared[name][...] = values


def _checked_step(result: Any) -> tuple[Any, ...]:
    """Returns the step with one number as its reward, and one as each flag."""
    if type(result) is tuple and len(result) == 5:
        _, reward, terminated, truncated, _ = result
        if type(reward) in _NUMBERS and type(terminated) in _FLAGS and type(truncated) in _FLAGS:
            return result
    return tuple(column[0] for column in transposed_steps([result]))


def _copy_actions(names: Any, shared: Arrays) -> Any:
    """Copies the actions, nested like their `names`, since an environment may keep its action."""
    if isinstance(names, str):
        return shared[names].copy()
    if isinstance(names, dict):
        return {key: _copy_actions(one, shared) for key, one in names.items()}
    return tuple(_copy_actions(one, shared) for one in names)


def _step_envs(job: WorkerJob, share: range, shared: Arrays, actor: socket.socket) -> None:
    """Makes the environments, and steps them until the actor closes its side of the socket."""
    indices = range(job.first_index + share.start, job.first_index + share.stop)
    kind = _SharedAgentBatch if job.reader.agents else _SharedLoopBatch
    singles = list(map(EnvSource.of(job.recipe).single, indices))
    with contextlib.closing(kind(singles, job.reader, shared, job.actions)) as envs:
        try:
            raise_on_sigterm()  # ends a step that the actor will not wait for
            while command := actor.recv(1):
                if command == STEP:
                    envs.step()
                    actor.send(DONE)
                elif command == RESET:
                    envs.reset(_read_number(actor))
                    actor.send(DONE)
                elif command == CALL:
                    _call(singles, actor)
                else:
                    sums = envs.info, envs.final_info
                    _report(actor, sums=[(one.drain(), one.overflowed) for one in sums])
        finally:
            signal.signal(signal.SIGTERM, lambda *_: None)  # so that it does not interrupt the closing


def _read_number(actor: socket.socket) -> int:
    return int.from_bytes(actor.recv(8, socket.MSG_WAITALL))


def _call(singles: list[Any], actor: socket.socket) -> None:
    size = _read_number(actor)
    with actor.makefile("rb") as stream:  # nothing more comes before the answer, so it cannot read too far
        call = EnvCall(*decoded(json.loads(stream.read(size))))
    try:
        for env in singles:
            call.apply(env)
    except CallError as error:
        _report(actor, call_error=str(error))
    else:
        actor.send(DONE)


def _report(actor: socket.socket, **fields: Any) -> None:
    with contextlib.suppress(OSError):  # the actor may have left
        actor.sendall(json.dumps(fields).encode() + b"\n")


def _run_worker(job: WorkerJob, share: range, shared: Arrays, actor: socket.socket) -> None:
    if sys.platform != "win32":
        faulthandler.register(SHOW_STACK)
    _report(actor, pid=os.getpid())
    seed = job.global_seed + share.start
    receive_from_parent(job.recipe.code)
    try:
        with contextlib.suppress(Terminated), blame_environment(job.recipe.env), seeded(seed):
            _step_envs(job, share, take(shared, job.slots(share)), actor)
    except DistrlError as error:
        _report(actor, **error_fields(error))


def main(job_file: int, *descriptors: int) -> None:
    with open(job_file, "rb") as file:
        job: WorkerJob = pickle.load(file)
    shared, sockets = job.map_arrays(), [socket.socket(fileno=one) for one in descriptors]
    os.close(job.memory)
    os.chdir(job.directory)
    np.random.default_rng()  # NumPy imports this part on first use
    gc.freeze()  # a collection would write to every object, and so copy the shared pages
    workers = {}
    for share, actor in zip(job.shares, sockets, strict=True):
        actor.set_inheritable(False)
        actor.setblocking(True)  # it is not, if the environment has set a default timeout in the actor
        if not (pid := os.fork()):
            for other in sockets:
                if other is not actor:
                    other.close()
            _run_worker(job, share, shared, actor)
            return
        workers[pid] = actor

    def forward_signal(number: int, frame: object) -> None:
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    signal.signal(signal.SIGTERM, forward_signal)
    while workers:
        pid, status = os.wait()
        _report(workers.pop(pid), status=os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
