"""Which fault strikes which host, and when. The same arguments give the same schedule."""

import itertools
import random
from typing import NamedTuple

STEADY = "steady"  # its actor is never struck, so it lives throughout
VICTIMS = ("single-1", "single-2", "pool")
HOSTS = ("learner", STEADY, *VICTIMS)

HINDRANCES = ("freeze", "cut", "slow")
ACTOR_FAULTS = ("kill", *HINDRANCES)
RESTARTS = ("tear", "move", "corrupt")
LEARNER_FAULTS = ("fill", "partition", "damage", "rename", "delete", *RESTARTS)
FEWEST_FAULTS = len(LEARNER_FAULTS) + len(ACTOR_FAULTS) + 1  # a kill comes in two forms

SILENCE_SECONDS = 15  # distrl drops a link that is silent for so long
FULL_FORM_SECONDS = 120  # a shorter run has no room to outlast that, and is not checked on time or memory
_LONG_LIFE = 0.3, 0.75  # the part of a run in which the learner is not restarted
_LEARNER_SHARE = 1 / 5


class Fault(NamedTuple):
    at: float  # seconds after the first update; later if its host is still busy with the one before
    host: str
    kind: str
    seconds: float
    draw: float  # from 0 to 1: which of a pool's actors, how slow a link, how much of a file

    @property
    def is_long(self) -> bool:
        return self.seconds > SILENCE_SECONDS


def plan(seconds: float, count: int, seed: int) -> list[Fault]:
    rng = random.Random(seed)
    on_learner = max(len(LEARNER_FAULTS), round(count * _LEARNER_SHARE))
    kinds = list(itertools.islice(itertools.cycle(LEARNER_FAULTS + RESTARTS), on_learner))
    restarts = [kind for kind in kinds if kind in RESTARTS]
    others = [kind for kind in kinds if kind not in RESTARTS]
    half, (born, ends) = len(restarts) // 2, _LONG_LIFE
    stretches = [
        ("learner", restarts[:half], 0.0, born),
        ("learner", others, born, ends),
        ("learner", restarts[half:], ends, 0.98),
    ]
    # Three hosts and four kinds, so that each host meets each kind. A short run still kills in both forms.
    pairs = itertools.cycle(
        itertools.islice(zip(itertools.cycle(VICTIMS), itertools.cycle(ACTOR_FAULTS)), 12)
    )
    dealt = [("pool", "kill"), *itertools.islice(pairs, count - on_learner - 1)]
    rng.shuffle(dealt)
    stretches += [(host, [kind for one, kind in dealt if one == host], 0.0, 0.98) for host in VICTIMS]

    faults: list[Fault] = []
    for host, kinds, first, last in stretches:
        for index, kind in enumerate(kinds):
            at = seconds * (first + (last - first) * (index + rng.random() / 2) / len(kinds))
            earlier = sum(fault.kind == kind for fault in faults)
            can_be_long = seconds >= FULL_FORM_SECONDS and kind in (*HINDRANCES, "partition", "move")
            is_long = can_be_long and earlier % 4 == 0
            length = (
                SILENCE_SECONDS + rng.uniform(3, 7) if is_long else rng.uniform(1, min(7, seconds / 8 + 1))
            )
            faults.append(Fault(at, host, kind, length, rng.random()))
    return sorted(faults)
