"""What each fault does, and how it is made good."""

import asyncio
import contextlib
import fcntl
import os
import resource
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE

import psutil

from benchmarks.chaos import storage
from benchmarks.chaos.cluster import ACTORS, Broken, Cluster, Endpoint, until
from benchmarks.chaos.record import Struck
from benchmarks.chaos.schedule import Fault

_SLOWEST_KILOBITS, _FASTEST_KILOBITS = 64, 1024


async def strike(cluster: Cluster, fault: Fault) -> None:
    """Waits until the victim is at work, so that no fault is wasted."""
    if fault.host == "learner":
        await cluster.advances()
        action = _ON_LEARNER[fault.kind](cluster, fault)
    else:
        actors = [actor for actor in ACTORS if actor.host == fault.host]
        await cluster.delivers(actor := actors[int(fault.draw * len(actors))])
        action = _ON_ACTOR[fault.kind](cluster, fault, actor)
    began = time.monotonic()
    await action
    cluster.record.struck.append(Struck(fault, began, time.monotonic()))


async def _kill(cluster: Cluster, fault: Fault, actor: Endpoint) -> None:
    pid = _pid(cluster, actor)
    with cluster.network.cut(actor.host):  # for a moment, so that nothing leaves after its counter is read
        await cluster.count_sent(actor)
        os.kill(pid, signal.SIGSTOP)
    os.kill(pid, signal.SIGKILL)
    cluster.record.uncounted += cluster.fragment_steps
    if actor.host == "pool":
        await until(lambda: not psutil.pid_exists(pid), "`distrl actor --count` to notice a dead actor")
    else:
        await cluster.ended(actor.host)
        await asyncio.sleep(fault.seconds)
        cluster.start_actors(actor.host)


async def _freeze(cluster: Cluster, fault: Fault, actor: Endpoint) -> None:
    with frozen(_pid(cluster, actor)):
        await _hold(cluster, fault)


@contextlib.contextmanager
def frozen(pid: int) -> Iterator[None]:
    """A shell does the thawing, even if this program is killed. A frozen orphan would stay for ever."""
    script = f"kill -STOP {pid}; echo; read _; kill -CONT {pid}"
    with subprocess.Popen(["sh", "-c", script], stdin=PIPE, stdout=PIPE, start_new_session=True) as shell:
        assert shell.stdout
        shell.stdout.readline()
        yield


def _pid(cluster: Cluster, actor: Endpoint) -> int:
    if (pid := cluster.network.hosts[actor.host].listener(actor.port)) is None:
        raise Broken(f"The actor at {actor.host}:{actor.port} ended unasked.")
    return pid


async def _cut(cluster: Cluster, fault: Fault, actor: Endpoint) -> None:
    with cluster.network.cut(actor.host):
        await _hold(cluster, fault)


async def _slow(cluster: Cluster, fault: Fault, actor: Endpoint) -> None:
    kilobits = _SLOWEST_KILOBITS * (_FASTEST_KILOBITS / _SLOWEST_KILOBITS) ** fault.draw
    with cluster.network.slowed(actor.host, round(kilobits)):
        await _hold(cluster, fault)


async def _hold(cluster: Cluster, fault: Fault) -> None:
    """A hindrance stays until the run advances in spite of it, so that even a brief one shows a stall."""
    await asyncio.sleep(fault.seconds)
    await cluster.advances()


async def _partition(cluster: Cluster, fault: Fault) -> None:
    with cluster.network.cut("learner"):
        await asyncio.sleep(fault.seconds)
    await cluster.recovers()


async def _move(cluster: Cluster, fault: Fault) -> None:
    """In the long form its node is lost, so the actors get no word that the connection has ended."""
    with cluster.network.cut("learner") if fault.is_long else contextlib.nullcontext():
        await cluster.look()
        cluster.processes["learner"].kill()
        await cluster.ended("learner")
        cluster.network.renumber("learner")
    await cluster.restart_learner()


async def _tear(cluster: Cluster, fault: Fault) -> None:
    """A write takes under a millisecond, too little to aim at. So the kernel sends the signals."""
    learner = psutil.Process(cluster.processes["learner"].pid)
    older = set(cluster.checkpoints.glob(".*.part"))
    while True:
        with _signalled(learner.pid, signal.SIGSTOP, cluster.checkpoints, fcntl.DN_CREATE):
            await until(
                lambda: learner.status() == psutil.STATUS_STOPPED, "the learner to begin a checkpoint"
            )
        begun = set(cluster.checkpoints.glob(".step-*.part")) - older
        if begun and not (unfinished := begun.pop()).stat().st_size:
            break
        learner.resume()  # it had made some other file
    whole_bytes = max(cluster.checkpoints.glob("step-*")).stat().st_size
    written = int(whole_bytes * (0.1 + 0.8 * fault.draw))
    learner.rlimit(resource.RLIMIT_FSIZE, (written, written))  # cuts its next write short
    with _signalled(learner.pid, signal.SIGKILL, cluster.checkpoints, fcntl.DN_MODIFY):
        learner.resume()
        await cluster.ended("learner")
    if unfinished.exists():
        cluster.life.torn = unfinished.name, unfinished.stat().st_size
    await cluster.restart_learner()


@contextlib.contextmanager
def _signalled(pid: int, number: int, directory: Path, event: int) -> Iterator[None]:
    """The process gets the signal before it returns from the next call that causes the event."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, pid)
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, number)
        fcntl.fcntl(descriptor, fcntl.F_NOTIFY, event)
        yield
    finally:
        os.close(descriptor)


_ON_ACTOR = {"kill": _kill, "freeze": _freeze, "cut": _cut, "slow": _slow}
_ON_LEARNER = {
    "partition": _partition,
    "move": _move,
    "tear": _tear,
    "fill": storage.fill,
    "damage": storage.damage,
    "rename": storage.rename,
    "delete": storage.delete,
    "corrupt": storage.corrupt,
}
