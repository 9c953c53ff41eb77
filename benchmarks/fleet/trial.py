"""One timed run of one side."""

import logging
import multiprocessing
import time
from multiprocessing.connection import Connection

from benchmarks.fleet.actors import bare_actors, distrl_actors
from benchmarks.fleet.learners import bare_learner, distrl_learner
from benchmarks.fleet.works import Work
from distrl.core.machine import keep_freed_memory

SIDES = {"distrl": (distrl_learner, distrl_actors), "bare": (bare_learner, bare_actors)}
_WARM_UP_SECONDS, _WARM_UP_BATCHES = 1.0, 3


def _time_learner(side: str, work: Work, keys: str, seconds: float, pipe: Connection) -> None:
    logging.disable(logging.WARNING)  # more actors than work is the point here
    keep_freed_memory()  # as a real learner does, and for both sides
    batches = SIDES[side][0](work, keys, pipe.send)
    next(batches)
    for least_seconds, least_batches in ((_WARM_UP_SECONDS, _WARM_UP_BATCHES), (seconds, 2)):
        started, cpu, fragments = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - started < least_seconds or fragments < least_batches * work.batch:
            fragments += next(batches)
    pipe.send((fragments / (time.perf_counter() - started), (time.process_time() - cpu) / fragments))
    pipe.recv()


def trial(side: str, work: Work, keys: str, seconds: float) -> tuple[float, float]:
    """Fragments a second, and the learner's CPU seconds for each. Both ends are new processes."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    processes = [spawn.Process(target=_time_learner, args=(side, work, keys, seconds, theirs))]
    processes[0].start()
    theirs.close()
    try:
        processes.append(spawn.Process(target=SIDES[side][1], args=(work, ours.recv(), keys)))
        processes[1].start()
        return ours.recv()
    finally:
        for process in processes:
            process.kill()
            process.join()
