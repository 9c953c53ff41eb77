"""Finds a run's bottleneck from two readings of its learner's metrics.

deploy/monitoring/alerts.yml has the same rule as `distrl:bottleneck`.
"""

from collections.abc import Mapping
from typing import NamedTuple

Reading = Mapping[str, float]  # by the names in metrics.jsonl

BUSY_BELOW = 0.25  # a learner that waits for less of its time than this is the limit
NETWORK_FROM = 1 / 3  # of a fragment's time
SURPLUS_BELOW = 2 / 3  # of the actors in use while the learner waits


class Diagnosis(NamedTuple):
    name: str  # finished, stuck, no_actors, learner, network, batch or actors
    verdict: str
    evidence: str
    advice: str = ""


_FINISHED = Diagnosis("finished", "The run is finished.", "The learner stays a little to tell late actors.")
STUCK = Diagnosis(
    "stuck",
    "The learner is stuck.",
    "Its /healthz fails: its loop has made no progress for stall_seconds.",
    "Start it again; it resumes from the last checkpoint. If an update takes that long, raise stall_seconds.",
)
_NO_ACTORS = Diagnosis(
    "no_actors",
    "No actors are connected.",
    "The learner has nothing to train on.",
    "Start some with `distrl actor`. If they are running, their logs say why they cannot join.",
)
_NONE_HERE = Diagnosis(
    "no_actors",
    "This rank has no actors.",
    "It trains on what the other ranks receive.",
    "Give `distrl status` the metrics address of one of those.",
)


def gain(before: Reading, after: Reading, metric: str) -> float:
    """How far a counter has risen, summed over its labels unless it names one."""
    keys = (key for key in after if metric in (key, key.partition("/")[0]))
    return sum(after[key] - before.get(key, 0.0) for key in keys)


def find_bottleneck(before: Reading, after: Reading) -> Diagnosis:
    """With an empty `before`, over the time since the learner started."""
    seconds, waited = (gain(before, after, name) for name in ("phase_seconds", "phase_seconds/wait"))
    connected, overdue = after.get("actors_connected", 0.0), after.get("actors_overdue", 0.0)
    if after.get("run_finished"):
        return _FINISHED
    if seconds <= 0:
        return Diagnosis(
            "stuck",
            "The learner is in one long update, or stuck.",
            "Its loop made no progress between the readings.",
            "Look for longer, with --seconds. Its /healthz fails once this has lasted for stall_seconds.",
        )
    if not connected:
        return _NONE_HERE if after.get("learner_ranks", 1) > 1 else _NO_ACTORS
    waits = f"The learner waits for {waited / seconds:.0%} of its time"
    if waited < BUSY_BELOW * seconds:
        return _learner(waits, gain(before, after, "phase_seconds/report") / seconds, after)
    work = gain(before, after, "fleet_phase_seconds") - gain(before, after, "fleet_phase_seconds/wait")
    if after.get("actor_resident"):
        in_env = gain(before, after, "fleet_phase_seconds/env") / max(work, 1e-9)
        return Diagnosis(
            "actors",
            "The rollout is the bottleneck.",
            f"It takes {waited / seconds:.0%} of the time, and the simulator {in_env:.0%} of that.",
            "Raise envs_per_actor until the device is busy, or start a learner rank on each GPU.",
        )
    transit = gain(before, after, "transit_seconds")
    if work <= 0:
        return Diagnosis(
            "actors",
            "The actors deliver nothing.",
            f"{connected:.0f} are connected, {overdue:.0f} of them overdue, and no fragment came.",
            "Look for longer, with --seconds. If that stays so, the environment hangs or the link is cut.",
        )
    on_the_wire = f"{transit / (work + transit):.0%} of a fragment's time is on the wire"
    if transit >= NETWORK_FROM * (work + transit):
        return Diagnosis(
            "network",
            "The network is the bottleneck.",
            f"{waits}, and {on_the_wire}.",
            "Move the actors nearer to the learner. For images, set compression=lz4 or zstd.",
        )
    in_use, ready = (work + transit) / waited, min(connected, before.get("actors_connected") or connected)
    if "max_lag" in after and in_use < SURPLUS_BELOW * (ready - overdue):
        return Diagnosis(
            "batch",
            "There are more actors than ppo.max_lag and the batch leave work for.",
            f"{waits}, and even then only {in_use:.1f} of {connected:.0f} actors are at work.",
            f"Give the learner actors={connected:.0f} and leave envs_per_actor unset, to cut the batch "
            "finer; or run fewer actors. A new run can raise ppo.batch_size or ppo.max_lag.",
        )
    in_env = gain(before, after, "fleet_phase_seconds/env") / work
    return Diagnosis(
        "actors",
        "The actors are the bottleneck.",
        f"{waits}, and only {on_the_wire}. The environment takes {in_env:.0%} of the actors' work.",
        _more_actors(after),
    )


def _learner(waits: str, reporting: float, after: Reading) -> Diagnosis:
    advice = "Give it more cores or a GPU, or run several learners. More actors would not help."
    if reporting > 0.5:
        advice = f"Saving and logs take {reporting:.0%}: raise checkpoint_seconds, or use a faster disk."
    elif after.get("learner_ranks", 1) > 1:
        advice = "The slowest rank sets the pace. Give the ranks more cores or GPUs, or add ranks."
    return Diagnosis("learner", "The learner is the bottleneck.", f"{waits}.", advice)


def _more_actors(after: Reading) -> str:
    delivering = after["actors_connected"] - after.get("actors_overdue", 0.0)
    if delivering < (wanted := after.get("actors_wanted", 0.0)):
        return f"Only {delivering:.0f} of the {wanted:.0f} in `actors` deliver. Bring the others back."
    if after.get("max_lag") == 0:
        return (
            "Raise `actors` and start that many. In a new run, ppo.max_lag=1 lets them work during updates."
        )
    return "Raise `actors` and start that many, on cores of their own."
