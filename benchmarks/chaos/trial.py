"""The story of one run: start, suffer the schedule, and finish."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence

from benchmarks.chaos.cluster import ACTORS, PATIENCE_SECONDS, Cluster, until
from benchmarks.chaos.faults import strike
from benchmarks.chaos.schedule import ACTOR_FAULTS, FULL_FORM_SECONDS, HOSTS, Fault

_LAST_SHARE = 0.03  # of the steps, which come after the faults


async def conduct(
    cluster: Cluster, faults: Sequence[Fault], seconds: float, least_steps: int, tell: Callable[[str], None]
) -> None:
    cluster.start_learner()
    for host in HOSTS[1:]:
        cluster.start_actors(host)
    async with asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(cluster.watch())
        await cluster.advances()
        cluster.read_config()
        began = time.monotonic()

        async def harass(host: str) -> None:
            for fault in (fault for fault in faults if fault.host == host):
                await asyncio.sleep(began + fault.at - time.monotonic())
                now, steps = time.monotonic() - began, cluster.figure("env_steps")
                tell(f"{now:5.0f} s  step {steps:11,.0f}  {_name(fault)}")
                await strike(cluster, fault)

        await asyncio.wait([tasks.create_task(harass(host)) for host in HOSTS])
        await asyncio.sleep(began + seconds - time.monotonic())
        await asyncio.wait([tasks.create_task(cluster.delivers(actor)) for actor in ACTORS])
        while cluster.figure("env_steps") < least_steps:
            await cluster.advances()
        await _finish(cluster, is_full_form=seconds >= FULL_FORM_SECONDS)
        watching.cancel()


async def _finish(cluster: Cluster, is_full_form: bool) -> None:
    """Nobody knows beforehand how many steps fill the time, so the learner is restarted with its goal."""
    record = cluster.record
    await cluster.stop_learner()
    for actor in ACTORS:
        await cluster.count_sent(actor)
    goal = int(max(cluster.life.whole) * (1 + _LAST_SHARE)) + 1
    # On an overloaded machine, an actor or a scrape could miss the usual few seconds after the end.
    cluster.start_learner(goal, *([] if is_full_form else [f"linger_seconds={2 * PATIENCE_SECONDS}"]))
    cluster.may_end.update(HOSTS[1:])
    await until(lambda: cluster.figure("run_finished"), "the run to finish")
    if not is_full_form:
        for host in HOSTS[1:]:
            await cluster.ended(host)
        await until((cluster.run_dir / "summary.json").exists, "the summary")
        await cluster.look()
        cluster.processes["learner"].terminate()
    record.statuses = {host: await cluster.ended(host) for host in HOSTS}
    record.summary = json.loads((cluster.run_dir / "summary.json").read_text())


def _name(fault: Fault) -> str:
    length = f" for {fault.seconds:.0f} s" if fault.kind in (*ACTOR_FAULTS, "fill", "partition") else ""
    return f"{fault.kind} {fault.host}{length}"
