import heapq
import itertools
from collections import Counter, deque

import numpy as np
import pytest

from distrl.core.errors import ProtocolError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Demand
from distrl.transport.credit import CreditScheduler, LockstepScheduler


def take_batch(scheduler, now):
    return scheduler.take() if scheduler.has_batch(now) else None


def simulate(scheduler, max_lag, paces, seed=0, updates=100):
    """Actors that take about `paces` seconds a fragment, on a clock of our own. Updates take no time."""
    rng, now, version = np.random.default_rng(seed), 0.0, 0
    queues, in_flight, batches, stale = [deque() for _ in paces], [], [], 0
    for actor in range(len(paces)):
        scheduler.join(actor)
    while version < updates:
        for actor, credit in scheduler.grant(now):
            queues[actor].append((credit, version))
        for actor, queue in enumerate(queues):
            if queue and all(actor != busy for _, busy, *_ in in_flight):
                seconds = paces[actor] * rng.uniform(0.8, 1.2)
                heapq.heappush(in_flight, (now + seconds, actor, *queue.popleft(), seconds))
        now = min(now + 0.1, in_flight[0][0]) if in_flight else now
        while in_flight and in_flight[0][0] <= now:
            _, actor, credit, made_by, seconds = heapq.heappop(in_flight)
            scheduler.redeem(actor, credit, Fragment(made_by, {"actor": actor}), seconds, now)
        stale += len(scheduler.remove_older_than(version - max_lag))
        assert scheduler.queue_depth <= scheduler.window + len(paces)
        assert now < 1e4, "stalled"
        if batch := take_batch(scheduler, now):
            batches.append([(fragment["actor"], version - fragment.version) for fragment in batch])
            version += 1
    return batches, stale, now


@pytest.mark.parametrize(
    ("fragments", "max_lag", "actors"), list(itertools.product([1, 3], [0, 1, 3], [1, 2, 7]))
)
def test_similar_actors_all_work_within_the_lag_and_nothing_is_wasted(fragments, max_lag, actors):
    batches, stale, _ = simulate(CreditScheduler(Demand(1, fragments, max_lag)), max_lag, [0.05] * actors)
    used = list(itertools.chain(*batches))
    assert stale == 0
    assert {len(batch) for batch in batches} == {fragments}
    assert max(lag for _, lag in used) <= max_lag
    assert (
        min(Counter(actor for actor, _ in used)[actor] for actor in range(actors)) > 0.7 * len(used) / actors
    )


def test_lag_lets_more_actors_buy_speed():
    seconds = [simulate(CreditScheduler(Demand(1, 4, 1)), 1, [0.05] * actors)[2] for actors in (1, 4, 8)]
    assert seconds[0] > 3.5 * seconds[1] > 3.5 * 1.5 * seconds[2]


@pytest.mark.parametrize("max_lag", [0, 1])
@pytest.mark.parametrize("slow_pace", [0.7, 20.0, 1e9])
def test_a_slow_or_frozen_actor_does_not_hold_up_the_others(max_lag, slow_pace):
    alone = simulate(CreditScheduler(Demand(1, 3, max_lag)), max_lag, [0.05, 0.05], updates=300)[2]
    together = simulate(
        CreditScheduler(Demand(1, 3, max_lag)), max_lag, [0.05, 0.05, slow_pace], updates=300
    )[2]
    assert together < 1.4 * alone


@pytest.mark.parametrize("max_lag", [0, 2])
def test_lockstep_batches_do_not_depend_on_timing(max_lag):
    outcomes = [
        simulate(LockstepScheduler(Demand(1, 3, max_lag), 3), max_lag, paces, seed)[:2]
        for seed, paces in enumerate([[0.1, 0.1, 0.1], [0.01, 5.0, 0.3]])
    ]
    assert outcomes[0] == outcomes[1]


def test_a_credit_is_spent_once_and_a_leavers_share_goes_to_the_rest():
    scheduler = CreditScheduler(Demand(1, 2, 0))
    scheduler.join(0)
    scheduler.join(1)
    assert scheduler.grant(0.0) == [(0, 0), (1, 1)]
    scheduler.redeem(0, 0, Fragment(0, {}), 0.1, 0.1)
    with pytest.raises(ProtocolError):
        scheduler.redeem(0, 0, Fragment(0, {}), 0.1, 0.1)
    assert scheduler.grant(0.2) == []
    scheduler.leave(1)
    assert scheduler.grant(0.2) == [(0, 2)]


def test_an_actor_that_hangs_in_the_very_first_fragment_is_not_waited_for():
    assert len(simulate(CreditScheduler(Demand(1, 2, 0)), 0, [1e9, 0.05])[0]) == 100


@pytest.mark.parametrize("actors", [1, 4])
def test_with_no_limit_on_lag_actors_stop_when_the_learner_falls_behind(actors):
    scheduler = CreditScheduler(Demand(1, 1, None))
    for actor in range(actors):
        scheduler.join(actor)
    for actor, credit in scheduler.grant(0.0):
        scheduler.redeem(actor, credit, Fragment(0, {}), 0.1, 0.1)
    assert (scheduler.queue_depth, scheduler.grant(100.0)) == (actors + 1, [])
    assert len(take_batch(scheduler, 100.0)) == len(scheduler.grant(100.0)) == 1


def test_with_no_limit_on_lag_a_late_fragment_holds_up_no_other():
    scheduler = CreditScheduler(Demand(1, 1, None))
    scheduler.join(0)
    scheduler.join(1)
    actor, credit = scheduler.grant(0.0)[1]
    scheduler.redeem(actor, credit, Fragment(7, {}), 0.1, 0.1)
    assert [fragment.version for fragment in take_batch(scheduler, 0.1)] == [7]


def test_time_on_the_way_counts_against_an_actor_but_the_learners_absence_does_not():
    scheduler = CreditScheduler(Demand(1, 2, 0))
    scheduler.join(0)
    scheduler.join(1)
    scheduler.grant(0.0)
    scheduler.note_learner_busy(0.25)
    assert scheduler.redeem(0, 0, Fragment(0, {}), 0.05, 0.3) == pytest.approx(0)
    assert scheduler.redeem(1, 1, Fragment(0, {}), 0.05, 0.9, other_work=0.1) == pytest.approx(0.5)
    assert len(take_batch(scheduler, 0.9)) == 2
    assert [actor for actor, _ in scheduler.grant(0.9)] == [0, 0]


@pytest.mark.parametrize("max_lag", [0, 1])
def test_one_fast_actor_does_not_idle_the_rest(max_lag):
    even, uneven = (
        simulate(CreditScheduler(Demand(1, 16, max_lag)), max_lag, [0.4] * 15 + [pace])[2]
        for pace in (0.4, 0.08)
    )
    assert uneven < 1.1 * even


def test_an_actor_that_is_slow_beside_another_learners_counts_for_less_until_it_is_tried_again():
    scheduler = CreditScheduler(Demand(1, 1, 0))
    scheduler.join(0)
    scheduler.grant(0.0)
    scheduler.redeem(0, 0, Fragment(0, {}), 0.5, 0.5)
    scheduler.grant(1.0)
    assert (scheduler.best_pace, scheduler.strength) == (0.5, 1)
    scheduler.best_pace_anywhere = 0.125
    scheduler.grant(2.0)
    assert scheduler.strength == 1 / 4
    scheduler.grant(6.0)
    assert scheduler.strength == 1


def overlapped(max_lag, pace, update_seconds, fragments=4, actors=4, updates=30):
    """Credits flow during updates, and the next batch is taken early. Returns each fragment's lag.

    `pace(actor, is_training)` gives the seconds of a fragment.
    """
    scheduler, lags = CreditScheduler(Demand(8, fragments, max_lag)), []
    version, ends, queues, due = 0, None, [deque() for _ in range(actors)], {}
    for actor in range(actors):
        scheduler.join(actor)
    for now in itertools.count(step=0.25):
        for actor in [actor for actor, (at, *_) in due.items() if at <= now]:
            _, credit, made_with = due.pop(actor)
            scheduler.redeem(actor, credit, Fragment(made_with, {}), 0.25, now)
        if ends and ends <= now:
            version, ends = version + 1, None
            scheduler.note_published()
        if version == updates:
            break
        for actor, credit in scheduler.grant(now):
            queues[actor].append((credit, version))
        while scheduler.in_training < 2 and scheduler.has_batch(now):
            lags += [version + scheduler.in_training - one.version for one in scheduler.take()]
            scheduler.in_training += 1
        ends = ends or (scheduler.in_training and now + update_seconds)
        for actor, queue in enumerate(queues):
            if queue and actor not in due:
                due[actor] = (now + pace(actor, bool(ends)), *queue.popleft())
    return lags


@pytest.mark.parametrize(("max_lag", "update_seconds"), [(0, 1), (1, 0.25), (1, 3), (3, 3)])
def test_credits_granted_during_an_update_keep_to_the_lag(max_lag, update_seconds):
    assert max(overlapped(max_lag, lambda *_: 0.5, update_seconds)) == max_lag


def test_an_actor_that_an_update_slows_is_not_replaced_while_nobody_waits_for_it():
    assert max(overlapped(1, lambda actor, is_training: 4 if is_training and not actor else 0.25, 5)) == 1


def with_slow_steps(max_lag, seconds, env_seconds, period=4, updates=60):
    """Each actor's every `period`-th fragment takes `seconds`, of which its steps take `env_seconds`.

    Returns the lags, and the slow ones' count.
    """
    scheduler, version, lags, slow = CreditScheduler(Demand(1, 2, max_lag)), 0, [], Counter()
    queues, due, made = [deque(), deque()], {}, [0, 1]
    for actor in range(2):
        scheduler.join(actor)
    now = 0.0
    while version < updates:
        now += 1 / 16
        for actor in [actor for actor, (at, *_) in due.items() if at <= now]:
            _, credit, made_with, spent = due.pop(actor)
            fragment = Fragment(made_with, {"is_slow": spent == seconds})
            scheduler.redeem(actor, credit, fragment, spent, now, env_seconds=min(spent, env_seconds))
        slow["discarded"] += len(scheduler.remove_older_than(version - max_lag))
        if batch := take_batch(scheduler, now):
            lags += [version - one.version for one in batch]
            slow["trained"] += sum(one["is_slow"] for one in batch)
            version += 1
        for actor, credit in scheduler.grant(now):
            queues[actor].append((credit, version))
        for actor, queue in enumerate(queues):
            if queue and actor not in due:
                made[actor] += 1
                spent = 1 / 16 if made[actor] % period else seconds
                due[actor] = (now + spent, *queue.popleft(), spent)
    return lags, slow


@pytest.mark.parametrize("max_lag", [0, 1])
@pytest.mark.parametrize(("seconds", "period"), [(2, 4), (30, 4), (2, 10)])
@pytest.mark.parametrize("share", [1, 0.9])
def test_slow_resets_lose_no_fragment_and_after_the_first_keep_to_the_lag(max_lag, seconds, period, share):
    lags, slow = with_slow_steps(max_lag, seconds, share * seconds, period)
    assert slow["discarded"] == 0
    assert slow["trained"] == pytest.approx(len(lags) / period, abs=2)
    assert max(lags[len(lags) // 2 :]) <= max_lag


@pytest.mark.parametrize("max_lag", [0, 1])
@pytest.mark.parametrize("env_seconds", [0, 0.25, 0.5])
def test_a_fragment_that_is_late_mostly_for_another_reason_is_still_held_to_the_lag(max_lag, env_seconds):
    """Also where it would just have been in time if its steps had taken none."""
    for seconds in np.arange(17, 33) / 16:
        lags, slow = with_slow_steps(max_lag, seconds, env_seconds, 10)
        assert max(lags) == max_lag, seconds
    assert slow["discarded"] > 0  # at the longest delay
