"""The faults on the learner's disk and files. Each notes what the run had before it, and has after it."""

import contextlib
import json
import os
import shutil
import time
from pathlib import Path

from benchmarks.chaos import inventory
from benchmarks.chaos.cluster import Cluster, until
from benchmarks.chaos.inventory import BEST, CONFIG, METRICS, RECORDING, Inventory
from benchmarks.chaos.record import Loss
from benchmarks.chaos.schedule import Fault

_SETTLED_SECONDS = 0.2  # a learner knows a file by its size and time, which it reads just after writing it
_OTHER_RUN = (
    *(BEST, CONFIG, METRICS, RECORDING, "summary.json", "replay/block-9999999999.safetensors"),
    *(f"checkpoints/step-{step:016d}.safetensors" for step in (1, 10**15)),
)


async def fill(cluster: Cluster, fault: Fault) -> None:
    had = await _holdings(cluster)
    left = dict(had)
    ballast, failures = cluster.disk / "ballast", cluster.figure("checkpoint_failures")
    full_until = time.monotonic() + fault.seconds

    def is_felt() -> bool:
        # Again and again, since a checkpoint that was under way frees the room of an older one.
        with ballast.open("ab", buffering=0) as file, contextlib.suppress(OSError):
            while file.write(bytes(1 << 20)):
                pass
        left.update({kind: left[kind] & now for kind, now in inventory.take(cluster.run_dir).items()})
        return cluster.figure("checkpoint_failures") > failures + 1 and time.monotonic() > full_until

    await until(is_felt, "two saves to fail on the full disk")
    await cluster.advances()
    ballast.unlink()
    rows = cluster.run_dir / METRICS
    size = rows.stat().st_size
    await _compare(cluster, fault, had, left)
    await until(lambda: rows.stat().st_size > size, "a row of metrics after the disk was freed")


async def damage(cluster: Cluster, fault: Fault) -> None:
    had, run_dir = await _holdings(cluster), cluster.run_dir
    await until(
        lambda: not had["best policies"] or time.time() - (run_dir / BEST).stat().st_mtime > _SETTLED_SECONDS,
        "the best policy to rest",
    )
    for path in (*run_dir.glob("replay/block-*"), run_dir / BEST):
        with contextlib.suppress(FileNotFoundError):
            _cut_short(path, fault)
    for name in (CONFIG, METRICS, RECORDING):
        (run_dir / name).unlink(missing_ok=True)
    await _compare(cluster, fault, had)


async def rename(cluster: Cluster, fault: Fault) -> None:
    had, old = await _holdings(cluster), cluster.run_dir
    cluster.run_dir = old.rename(old.with_name(f"run-{len(cluster.other_runs)}"))
    _plant_other_run(cluster, old)
    await _compare(cluster, fault, had)


async def delete(cluster: Cluster, fault: Fault) -> None:
    had, old = await _holdings(cluster), cluster.run_dir

    def is_deleted() -> bool:
        shutil.rmtree(old, ignore_errors=True)  # it fails if the learner adds a file meanwhile
        return not old.exists()

    await until(is_deleted, "the run's directory to go")
    _plant_other_run(cluster, old)
    await until(lambda: list(cluster.disk.glob("*/.lock")), "the learner to take a new directory")
    cluster.run_dir = next(cluster.disk.glob("*/.lock")).parent
    await _compare(cluster, fault, had)


async def corrupt(cluster: Cluster, fault: Fault) -> None:
    """No learner has the files in memory, so what is damaged is lost. Nothing else may be."""
    await until(lambda: (cluster.run_dir / METRICS).read_bytes().count(b"\n") > 1, "two rows of metrics")
    for _ in range(2):  # so that both are older than the checkpoint that stays whole
        await _next_checkpoint(cluster)
    await cluster.stop_learner()
    run_dir, life = cluster.run_dir, cluster.life
    newest = max(cluster.checkpoints.glob("step-*"))
    for path in (newest, run_dir / "summary.json"):
        _cut_short(path, fault)
    cluster.corrupted.add((newest.name, newest.stat().st_size))
    life.whole.remove(max(life.whole))
    first, rest = (run_dir / METRICS).read_bytes().split(b"\n", 1)
    late = json.dumps(json.loads(first) | {"env_steps": 10**15, "corrupted": True}).encode()
    (run_dir / METRICS).write_bytes(late + b"\n" + rest + b'{"env_st')
    if (run_dir / RECORDING).exists():
        os.truncate(run_dir / RECORDING, (run_dir / RECORDING).stat().st_size - 1)
    # The replay goes back with the checkpoint, and so do the metrics.
    had = inventory.take(run_dir, most_replay_rows=1, last_step=max(life.whole))
    await cluster.restart_learner()
    await _compare(cluster, fault, had)


async def _holdings(cluster: Cluster) -> Inventory:
    """The oldest block of a replay may have rows that are no longer in use."""
    await _next_checkpoint(cluster)
    return inventory.take(cluster.run_dir, cluster.figure("replay_size"))


async def _next_checkpoint(cluster: Cluster) -> None:
    await cluster.look()
    steps = cluster.figure("env_steps")
    await until(lambda: max(cluster.life.whole, default=0) > steps, "a new checkpoint")


async def _compare(cluster: Cluster, fault: Fault, had: Inventory, *meanwhile: Inventory) -> None:
    for _ in range(2):  # once the second has appeared, the first save after the fault is over
        await _next_checkpoint(cluster)
    later = [*meanwhile, inventory.take(cluster.run_dir)]
    for kind, items in had.items():
        kept = items.intersection(*(one[kind] for one in later))
        cluster.record.losses.append(Loss(fault.kind, kind, len(items), len(items - kept)))


def _cut_short(path: Path, fault: Fault) -> None:
    os.truncate(path, int(path.stat().st_size * (0.1 + 0.8 * fault.draw)))


def _plant_other_run(cluster: Cluster, path: Path) -> None:
    """Files with the names that a learner would replace or delete."""
    for name in _OTHER_RUN:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(name.encode())
    cluster.other_runs[path] = {name: name.encode() for name in _OTHER_RUN}
