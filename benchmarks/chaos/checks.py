"""Verdicts on a record. Each check gives its figures, and the problems that it found."""

import base64
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from zmq.utils import z85

from benchmarks.chaos.record import Figures, Footprint, Life, Record, Scrape, Struck
from benchmarks.chaos.schedule import ACTOR_FAULTS, HINDRANCES, LEARNER_FAULTS

LONGEST_PAUSE_SECONDS = 10  # a learner that waited until the silent link was dropped would pause for 15
LEAST_PACE = 0.25
MOST_LOST = 0.05
MOST_GROWTH_MIB, MOST_GROWTH_FILES = 4, 3
_LIKE_AGE_SECONDS = 2, 6


class Verdict(NamedTuple):
    name: str
    figures: str
    problems: list[str]


def check_all(record: Record, planned: int, least_score: float, is_full_form: bool) -> list[Verdict]:
    verdicts = [faults(record, planned), ending(record), score(record, least_score)]
    verdicts += [check(record) for check in (balance, totals, sent, resumes, kept, other_runs)]
    verdicts += [check(record) for check in (logs, files, secrecy)]
    if is_full_form:  # these need many samples, or a machine that is not overloaded
        verdicts += [check(record) for check in (lost, pauses, pace)]
        verdicts += [check(record) for check in (actor_memory, learner_memory, restart_memory)]
    return verdicts


def _verdict(name: str, figures: str, *conditions: tuple[object, str]) -> Verdict:
    """Each condition is what should hold, and what to say if it does not."""
    return Verdict(name, figures, [problem for holds, problem in conditions if not holds])


def faults(record: Record, planned: int) -> Verdict:
    counts = Counter(struck.fault.kind for struck in record.struck)
    kinds = ", ".join(f"{counts[kind]} {kind}" for kind in ACTOR_FAULTS + LEARNER_FAULTS)
    long = sum(struck.fault.is_long for struck in record.struck)
    torn = sum(bool(life.torn and life.torn[1]) for life in record.lives)
    return _verdict(
        "faults",
        f"{counts.total()}: {kinds}; {long} long; {torn} half-written checkpoints",
        (counts.total() == planned, f"{planned} were planned"),
        (torn == counts["tear"], "a kill missed the writing of its checkpoint"),
    )


def ending(record: Record) -> Verdict:
    return _verdict(
        "ending",
        ", ".join(f"{host} {status}" for host, status in record.statuses.items()),
        (set(record.statuses.values()) == {0}, "every process should exit with status 0"),
        (record.summary.get("status") == "finished", "the summary does not say that the run finished"),
    )


def score(record: Record, least: float) -> Verdict:
    return _verdict("score", f"{record.score:.4g}, needs {least:g}", (record.score >= least, "too low"))


def _discarded(figures: Figures) -> Counter[str]:
    parts = {name.partition("discarded_steps/")[2]: int(steps) for name, steps in figures.items()}
    return Counter({reason: steps for reason, steps in parts.items() if reason})


def balance(record: Record) -> Verdict:
    problems = []
    for number, life in enumerate(record.lives, 1):
        for _, figures in life.scrapes:
            received, trained = figures["received_steps"], figures["trained_steps"]
            if missing := received - trained - figures["queued_steps"] - _discarded(figures).total():
                problems.append(f"start {number}: {missing:,.0f} of {received:,.0f} steps are in no account")
            if trained != (rise := figures["env_steps"] - life.resumed):
                problems.append(f"start {number}: {trained:,.0f} trained, but env_steps rose by {rise:,.0f}")
            if figures["refused_messages"] or figures["refused_connections"] or figures["actor_failures"]:
                problems.append(f"start {number}: an honest actor failed or was refused")
            if (lag := figures.get("policy_lag", 0)) > figures.get("max_lag", lag):
                problems.append(f"start {number}: it trained at a lag of {lag:g}, beyond max_lag")
    return Verdict("balance", f"{sum(len(life.scrapes) for life in record.lives):,} scrapes", problems)


def _books(lives: Iterable[Life]) -> Counter[str]:
    books: Counter[str] = Counter()
    for life in lives:
        last, saved = life.scrapes[-1].figures, max(life.whole)
        # A checkpoint may be newer than the last scrape. It took its further steps from the queue first.
        unseen = max(0, saved - int(last["env_steps"]))
        rolled_back = max(0, int(last["env_steps"]) - saved)
        books["received"] += int(last["received_steps"] + max(0, unseen - last["queued_steps"]))
        books["kept"] += int(last["trained_steps"]) + unseen - rolled_back
        books["rolled back"] += rolled_back
        books["queued at a stop"] += int(max(0, last["queued_steps"] - unseen))
        books.update(_discarded(last))
    return books


def totals(record: Record) -> Verdict:
    books = _books(record.lives)
    received, steps = books.pop("received"), record.summary["env_steps"]
    last = record.lives[-1].scrapes[-1].figures
    return _verdict(
        "totals",
        f"{received:,} received = " + " + ".join(f"{count:,} {fate}" for fate, count in books.items()),
        (received == books.total(), f"the right side makes {books.total():,}"),
        (books["kept"] == steps, f"the summary has {steps:,} steps"),
        (last["env_steps"] == steps, "the last scrape is not the summary's"),
        (not last["queued_steps"], "the finished run left steps in its queue"),
        (
            not _books(life for life in record.lives if not life.was_killed)["rolled back"],
            "a learner that had time to save lost steps",
        ),
    )


def sent(record: Record) -> Verdict:
    received = _books(record.lives[:-1])["received"]
    return _verdict(
        "sent",
        f"before the last start: {record.sent:,} (+{record.uncounted:,} at most), {received:,} received",
        (received <= record.sent + record.uncounted, "the learner counts steps that no actor sent"),
    )


def lost(record: Record) -> Verdict:
    """Steps that were on their way when a link or a process ended, or came after a learner's last scrape."""
    share = 1 - _books(record.lives[:-1])["received"] / max(record.sent, 1)
    return _verdict(
        "lost",
        f"{share:.2%} of the steps sent, limit {MOST_LOST:.0%}",
        (share <= MOST_LOST, "the learner may be dropping steps before it counts them"),
    )


def resumes(record: Record) -> Verdict:
    problems = [f"checkpoint {step:,} was damaged" for life in record.lives for step in life.damaged]
    for number, (before, life) in enumerate(itertools.pairwise(record.lives), 2):
        if life.resumed != (newest := max(before.whole)):
            problems.append(
                f"start {number} resumed at {life.resumed:,}; the newest whole one was {newest:,}"
            )
    seen = len(set().union(*(life.whole for life in record.lives)))
    return Verdict("resumes", f"{len(record.lives) - 1}, among {seen:,} checkpoints seen", problems)


def kept(record: Record) -> Verdict:
    had: Counter[str] = Counter()
    for loss in record.losses:
        had[loss.what] += loss.had
    return _verdict(
        "kept",
        ", ".join(f"{count:,} {what}" for what, count in had.items()),
        *((not lost, f"{fault} cost {lost:,} of {had:,} {what}") for fault, what, had, lost in record.losses),
    )


def other_runs(record: Record) -> Verdict:
    return _verdict(
        "other runs",
        f"{len(record.other_runs)} at the run's former paths",
        *(
            (not changed, f"the learner touched {', '.join(changed)} in {name}")
            for name, changed in record.other_runs.items()
        ),
    )


def _overlap(struck: Iterable[Struck], began: float, ended: float) -> set[str]:
    return {one.fault.kind for one in struck if one.began < ended and began < one.ended}


def _intervals(record: Record) -> Iterable[tuple[float, float, set[str]]]:
    """Seconds, steps and faults between one advance and the next, while the learner could be reached."""
    for life in record.lives:
        by_steps = itertools.groupby(life.scrapes, lambda scrape: scrape.figures["trained_steps"])
        advances: list[Scrape] = [next(scrapes) for steps, scrapes in by_steps if steps]
        for (began, before), (ended, after) in itertools.pairwise(advances):
            kinds = _overlap(record.struck, began, ended)
            if not kinds & {"partition", "move", "tear"}:
                yield ended - began, after["trained_steps"] - before["trained_steps"], kinds


def pauses(record: Record) -> Verdict:
    seconds, _, kinds = max(_intervals(record), default=(0.0, 0.0, set()), key=lambda one: one[0])
    return _verdict(
        "pauses",
        f"longest {seconds:.1f} s ({', '.join(sorted(kinds)) or 'no fault'}), limit {LONGEST_PAUSE_SECONDS}",
        (seconds <= LONGEST_PAUSE_SECONDS, "the run stalled"),
    )


def pace(record: Record) -> Verdict:
    seconds: Counter[str] = Counter()
    steps: Counter[str] = Counter()
    for length, trained, kinds in _intervals(record):
        for kind in kinds.intersection(HINDRANCES) or ["calm"]:
            seconds.update({kind: length})
            steps.update({kind: trained})
    rates = {kind: steps[kind] / seconds[kind] for kind in ("calm", *HINDRANCES) if seconds[kind]}
    least = LEAST_PACE * max(rates.values(), default=0)
    return _verdict(
        "pace",
        "steps/s: " + ", ".join(f"{rate:,.0f} {kind}" for kind, rate in rates.items()),
        *((rate >= least, f"{kind} is under {LEAST_PACE:.0%} of the best") for kind, rate in rates.items()),
    )


def logs(record: Record) -> Verdict:
    return _verdict(
        "logs",
        f"{sum(text.count(10) for text in record.logs.values()):,} lines",
        *((b"Traceback" not in text, f"{name} has a traceback") for name, text in record.logs.items()),
    )


def files(record: Record) -> Verdict:
    try:
        rows = [json.loads(row) for row in record.run_files["metrics.jsonl"].splitlines()]
        steps = [row["env_steps"] for row in rows if "corrupted" not in row]
    except (ValueError, KeyError):
        steps = []
    return _verdict(
        "files",
        f"{len(record.run_files)} in the run directory, {len(steps):,} rows of metrics",
        (steps and steps == sorted(steps), "metrics.jsonl has a broken row, or one that was rolled back"),
        *((not name.endswith(".part"), f"{name} was left behind") for name in record.run_files),
    )


def secrecy(record: Record) -> Verdict:
    places = {**record.logs, **record.run_files, "a scrape": bytes(record.scraped)}
    forms = [
        form
        for key in record.secrets
        for form in (
            key,
            key.hex().encode(),
            base64.b64encode(key),
            z85.encode(key),
            repr(key)[2:-1].encode(),
        )
    ]
    return _verdict(
        "secrecy",
        f"{len(record.secrets)} keys sought in {sum(map(len, places.values())) / 2**20:.1f} MiB",
        (forms, "there was no key to look for"),
        *((not any(form in data for form in forms), f"{name} holds a key") for name, data in places.items()),
    )


def _growth(name: str, where: str, early: Sequence[Footprint], late: Sequence[Footprint]) -> Verdict:
    if not early or not late:
        return Verdict(name, where, ["too few samples; give more --seconds for so many faults"])
    mib = [median(one.mib for one in part) for part in (early, late)]
    opened = [median(one.files for one in part) for part in (early, late)]
    return _verdict(
        name,
        f"{mib[0]:.1f} to {mib[1]:.1f} MiB, {opened[0]:g} to {opened[1]:g} open files, {where}",
        (mib[1] - mib[0] <= MOST_GROWTH_MIB, f"grew by over {MOST_GROWTH_MIB} MiB"),
        (opened[1] - opened[0] <= MOST_GROWTH_FILES, f"opened over {MOST_GROWTH_FILES} more files"),
    )


def _drift(name: str, samples: Sequence[Footprint]) -> Verdict:
    """The second fifth of a life against the last. The first is its warm-up."""
    fifth, seconds = len(samples) // 5, samples[-1].at - samples[0].at
    return _growth(name, f"over {seconds:.0f} s", samples[fifth : 2 * fifth], samples[4 * fifth :])


def actor_memory(record: Record) -> Verdict:
    return _drift("actor memory", record.steady)


def learner_memory(record: Record) -> Verdict:
    return _drift("learner memory", max((life.footprints for life in record.lives), key=len))


def restart_memory(record: Record) -> Verdict:
    """Resumed learners a few seconds after their first update: the earlier half against the later."""
    youngest, oldest = _LIKE_AGE_SECONDS
    aged = [
        [one for one in life.footprints if youngest <= one.at - life.footprints[0].at <= oldest]
        for life in record.lives[1:]
    ]
    aged = [samples for samples in aged if samples]
    early, late = (list(itertools.chain(*half)) for half in (aged[: len(aged) // 2], aged[len(aged) // 2 :]))
    return _growth("restart memory", f"over {len(aged)} starts", early, late)
