import numpy as np
import pytest
from builders import random_fragment

from distrl.core.fragment import merge
from distrl.learner.distributed.batches import _divided, _spans
from distrl.learner.distributed.routes import ReplayRoutes, split_batch, transfers


@pytest.mark.parametrize(
    ("fragments", "actors", "shares"),
    [
        (4, [0, 0], [2, 2]),
        (4, [0, 3], [0, 4]),
        (8, [1, 3], [2, 6]),
        (1, [1, 1, 1], [1, 0, 0]),
        (4, [1, 40], [0, 4]),
    ],
)
def test_a_batch_is_split_by_the_speed_of_each_ranks_actors(fragments, actors, shares):
    assert split_batch(fragments, actors) == shares


def test_only_a_surplus_moves():
    moved = transfers(np.array([9, 0, 6, 1]), np.full(4, 4))
    assert moved.tolist() == [[4, 4, 0, 1], [0, 0, 0, 0], [0, 0, 4, 2], [0, 0, 0, 1]]


def test_the_parts_of_a_fragment_make_it_up_again():
    fragment = random_fragment(np.random.default_rng(0), 9, 7)
    parts = _divided(fragment, _spans([2, 0, 4, 1]))
    assert list(parts) == [0, 2, 3]
    np.testing.assert_equal(merge(list(parts.values())).arrays, fragment.arrays)


def routed(routes, speeds, rounds):
    """The environments that went [from rank, to rank], and how often the routes changed."""
    rng, moved, changes, waiting = np.random.default_rng(0), 0, 0, np.array(speeds) > 0
    for _ in range(rounds):
        waiting |= rng.random(len(speeds)) < speeds
        if waiting.any():
            before, chosen = routes.envs, routes.next_round(np.flatnonzero(waiting).tolist())
            assert ((routes.envs[chosen] > 0).sum(0) <= 1).all()
            waiting[chosen] = False
            moved += routes.envs * np.isin(np.arange(len(speeds)), chosen)[:, None]
            changes += (before != routes.envs).any()
    return moved, changes


@pytest.mark.parametrize("envs", [1, 256])
@pytest.mark.parametrize(
    "speeds", [(1, 0), (0.2, 0.6), (0, 0, 1), (0.5, 0.5, 0.1), (1, 1, 1, 1, 1, 0), (1, *[0] * 7)]
)
def test_shares_of_a_replay_stay_about_even_with_few_changes_of_route(speeds, envs):
    moved, changes = routed(ReplayRoutes(len(speeds), envs), speeds, 1000)
    assert moved.sum(0).min() > 0.75 * moved.sum(0).mean()
    assert changes < 60


def test_no_steps_move_once_all_ranks_have_equal_actors_again():
    routes = ReplayRoutes(3, 8)
    for speeds, moves in (((1, 1, 1), False), ((1, 0, 1), True), ((1, 1, 1), False)):
        routed(routes, speeds, 400)
        moved, _ = routed(routes, speeds, 200)
        assert (moved.trace() < moved.sum()) == moves
