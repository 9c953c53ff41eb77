"""`python -m distrl.envs.worker JOB SOCKET...`: forks a worker for each socket, and waits for them all.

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

from distrl.core.errors import DistrlError, InputError, blame_environment
from distrl.core.signals import Terminated, raise_on_sigterm
from distrl.core.specs import Arrays, ArraySpec, take
from distrl.envs.draws import seeded
from distrl.envs.reader import StepReader
from distrl.envs.recipe import PickledEnv, using
from distrl.envs.shared import SharedAgents, SharedSingles
from distrl.envs.source import EnvSource

# An actor sends one of these bytes; a seed of 8 bytes follows RESET. A worker answers with DONE, or with a
# report, which is a JSON object on one line.
RESET, STEP, INFO, DONE = b"r", b"s", b"i", b"."
SHOW_STACK = signal.SIGINT if sys.platform == "win32" else signal.SIGUSR1

_ALIGNMENT = 64


@dataclass(frozen=True)
class Job:
    """The actor's own objects for its own child, in a file that only the two have. No answer is pickled."""

    env: str
    env_args: Mapping[str, Any]
    directory: str
    recipe: bytes | None
    reader: StepReader
    first_index: int
    global_seed: int  # the first worker's, for the generators that `reset` does not seed
    shares: list[range]  # of the actor's environments, for each worker
    memory: int  # the descriptor of the shared arrays
    columns: Mapping[str, ArraySpec]  # their rows, one for each slot
    actions: Any  # the names of the action's columns, nested like its space

    def slots(self, envs: range) -> slice:
        each = len(self.reader.agents) or 1
        return slice(envs.start * each, envs.stop * each)

    def map_arrays(self) -> Arrays:
        """[slot, ...] over all workers. The first call gives the memory its size."""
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


def _work(job: Job, share: range, shared: Arrays, actor: socket.socket) -> None:
    """Until the actor closes its side."""
    indices = range(job.first_index + share.start, job.first_index + share.stop)
    kind = SharedAgents if job.reader.agents else SharedSingles
    singles = list(map(EnvSource(job.env, job.env_args).single, indices))
    with contextlib.closing(kind(singles, job.reader, shared, job.actions)) as envs:
        try:
            raise_on_sigterm()  # ends a step that the actor will not wait for
            _obey(envs, actor)
        finally:
            signal.signal(signal.SIGTERM, lambda *_: None)  # but not the closing


def _obey(envs: SharedSingles | SharedAgents, actor: socket.socket) -> None:
    while command := actor.recv(1):
        if command == STEP:
            envs.step()
            actor.send(DONE)
        elif command == RESET:
            envs.reset(int.from_bytes(actor.recv(8, socket.MSG_WAITALL)))
            actor.send(DONE)
        else:
            _report(actor, info=envs.info.drain(), overflowed=envs.info.overflowed)


def _report(actor: socket.socket, **fields: Any) -> None:
    with contextlib.suppress(OSError):  # the actor may have left
        actor.sendall(json.dumps(fields).encode() + b"\n")


def _be_worker(job: Job, share: range, shared: Arrays, actor: socket.socket) -> None:
    if sys.platform != "win32":
        faulthandler.register(SHOW_STACK)
    _report(actor, pid=os.getpid())
    seed = job.global_seed + share.start
    recipe = None if job.recipe is None else PickledEnv.received(job.env, job.recipe)
    try:
        with contextlib.suppress(Terminated), using(recipe), blame_environment(job.env), seeded(seed):
            _work(job, share, take(shared, job.slots(share)), actor)
    except DistrlError as error:
        _report(actor, error=str(error), is_input=isinstance(error, InputError))


def main(job_file: int, *descriptors: int) -> None:
    with open(job_file, "rb") as file:
        job: Job = pickle.load(file)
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
            _be_worker(job, share, shared, actor)
            return
        workers[pid] = actor

    def pass_on(number: int, frame: object) -> None:
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    signal.signal(signal.SIGTERM, pass_on)
    while workers:
        pid, status = os.wait()
        _report(workers.pop(pid), status=os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
