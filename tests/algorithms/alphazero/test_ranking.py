import numpy as np
import pytest

from distrl.algorithms.alphazero.ranking import Ranking, expected_rank
from distrl.algorithms.alphazero.settings import RankedSettings


def test_the_threshold_is_the_75th_percentile_of_the_last_250_returns():
    ranking, rng = Ranking(RankedSettings()), np.random.default_rng(0)
    ranking.add(np.full(100, 1e6))
    returns = rng.permutation(250) + 1.0
    ranking.add(returns)
    ranks = ranking.rank(returns, rng)
    assert ranking.threshold == 188  # the least with 75% at or below it
    np.testing.assert_array_equal(ranks[returns != 188], np.where(returns > 188, 1, -1)[returns != 188])


@pytest.mark.parametrize(("best_return", "wins"), [(None, 0.5), (0.4, 0.5), (0.3, 1)])
def test_a_coin_settles_a_tie_unless_it_is_the_best_possible(best_return, wins):
    ranking, returns = Ranking(RankedSettings(best_return=best_return)), np.full(4000, 0.1 + 0.2)
    ranking.add(returns)
    ranks = ranking.rank(returns, np.random.default_rng(0))
    assert set(ranks) <= {-1, 1}
    assert (ranks == 1).mean() == pytest.approx(wins, abs=0.03)


def test_a_tie_survives_the_thresholds_way_to_an_actor():
    returns = np.array([10 / 12, 10 / 11, 1])
    assert expected_rank(returns, float(np.float32(10 / 11)), None).tolist() == [-1, 0, 1]
