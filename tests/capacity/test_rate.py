import itertools

import numpy as np
import pytest

from distrl.capacity.rate import settled_rate


def switching(probability, seed=0, chains=1000):
    """Pays 1 in one of two states, and starts there. In the long run that is 0.5."""
    rng, pays = np.random.default_rng(seed), np.ones(chains, bool)
    while True:
        pays = pays ^ (rng.random(chains) < probability)
        yield pays


@pytest.mark.parametrize("period", [2, 11, 17, 31, 32])
def test_a_periodic_chain_is_within_its_error(period):
    rate = settled_rate(np.full(2, 5.0 * (step % period == 0)) for step in itertools.count())
    assert abs(rate.rate_bits - 5 / period) < rate.std_error < 2e-6


def test_a_chain_that_forgets_its_start_slowly_is_followed_for_longer():
    rate = settled_rate(switching(0.0005))
    assert rate.rate_bits == pytest.approx(0.5, abs=3 * rate.std_error)


def test_the_error_is_the_spread_of_repeated_measurements():
    rates = [settled_rate(switching(0.05, seed, chains=50)) for seed in range(40)]
    assert np.std([(rate.rate_bits - 0.5) / rate.std_error for rate in rates]) == pytest.approx(1, abs=0.3)


def test_a_rate_that_never_settles_comes_with_a_warning_and_a_wider_error(caplog):
    rate = settled_rate(np.full(2, 0.99995**step) for step in itertools.count())
    assert "has not forgotten its start" in caplog.text
    assert rate.std_error > rate.rate_bits
