"""What was seen of a run from outside. Times are on the monotonic clock."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.chaos.schedule import Fault

Figures = dict[str, float]  # by `name` or `name/label`, without `distrl_` and `_total`


class Scrape(NamedTuple):
    at: float
    figures: Figures


class Footprint(NamedTuple):
    at: float
    mib: float
    files: int  # apart from one for each connected actor


class Struck(NamedTuple):
    fault: Fault
    began: float
    ended: float


class Loss(NamedTuple):
    fault: str
    what: str
    had: int
    lost: int


@dataclass
class Life:
    """One learner process. Checkpoints go by their step."""

    resumed: int = 0  # as its log says
    scrapes: list[Scrape] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)  # from its first update on
    whole: set[int] = field(default_factory=set)
    damaged: set[int] = field(default_factory=set)
    torn: tuple[str, int] | None = None  # the name and size of the file that it died writing
    was_killed: bool = False  # or its last checkpoint was corrupted


@dataclass
class Record:
    lives: list[Life] = field(default_factory=list)
    struck: list[Struck] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    other_runs: dict[str, list[str]] = field(
        default_factory=dict
    )  # at its former paths: the files that changed
    steady: list[Footprint] = field(default_factory=list)
    sent: int = 0  # by the actors' own counters, up to the learner's last start
    uncounted: int = 0  # at most so many steps had left killed actors, who had yet to count them
    statuses: dict[str, int] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    score: float = float("nan")
    secrets: list[bytes] = field(default_factory=list)
    logs: dict[str, bytes] = field(default_factory=dict)
    run_files: dict[str, bytes] = field(default_factory=dict)
    scraped: bytearray = field(default_factory=bytearray)
