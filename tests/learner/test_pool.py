import math

import numpy as np
import pytest

from distrl.core.parameters import Parameters, Weights
from distrl.learner.pool import OpponentPool, performance_rating


def version(number):
    return Parameters(
        number, Weights.of({"w": np.full((2, 3), number, np.float32)}), {"mean": np.array([number])}
    )


def pool_of(size, *results):
    """`results` are the points and games against the versions 0, 1 and so on."""
    pool = OpponentPool(size)
    for number in range(len(results)):
        pool.add(version(number))
    pool.add_results(np.array([(number, *one) for number, one in enumerate(results)], float))
    return pool


def versions(pool):
    return [one.parameters.version for one in pool.opponents()]


@pytest.mark.parametrize("score", [0.1, 0.5, 0.75])
def test_the_rating_against_one_opponent_is_elos_formula(score):
    expected = 120 + 400 * math.log10(score / (1 - score))
    assert performance_rating([(120, 40 * score, 40)]) == pytest.approx(expected, abs=0.01)


def test_the_rating_recovers_the_strength_behind_simulated_games():
    rng, ratings = np.random.default_rng(0), np.array([0, 300, 500, 650])
    wins = rng.binomial(4000, 1 / (1 + 10 ** ((ratings - 560) / 400)))
    assert performance_rating(
        [(one, won, 4000) for one, won in zip(ratings, wins, strict=True)]
    ) == pytest.approx(560, abs=10)


def test_the_rating_stays_finite_when_every_game_is_won():
    assert pool_of(3, (100, 100)).rating() == pytest.approx(400 * math.log10(100.5 / 0.5), abs=0.01)


def test_an_opponent_is_played_more_the_more_the_learner_loses_to_it():
    shares = [one.share for one in pool_of(3, (89, 98), (49, 98), (9, 98)).opponents()]
    np.testing.assert_allclose(shares, np.array([0.01, 0.25, 0.81]) / 1.07)


def test_a_full_pool_drops_the_opponent_that_is_beaten_most_surely():
    pool = pool_of(3, (10, 50), (48, 50), (25, 50))
    pool.add(version(7))
    assert versions(pool) == [0, 2, 7]


def test_old_results_fade_as_new_games_are_played():
    pool = pool_of(1, (0, 100))
    pool.add_results(np.array([[0, 500, 500]], float))
    assert pool.score == pytest.approx(500 / 550)


def test_a_stored_pool_has_the_same_opponents_shares_and_rating():
    pool, loaded = pool_of(3, (10, 50), (48, 50), (25, 50)), OpponentPool(3)
    loaded.load(dict(sorted(pool.state().items(), reverse=True)), version(9).weights)
    assert loaded.rating() == pool.rating() and versions(loaded) == [0, 1, 2]
    for before, after in zip(pool.opponents(), loaded.opponents(), strict=True):
        assert before.share == after.share and before.parameters.statistics == after.parameters.statistics
        np.testing.assert_array_equal(before.parameters.weights.flat, after.parameters.weights.flat)
