import itertools

import numpy as np
import pytest
from builders import model_and_collector

from distrl.capacity.rate import converged_rate, distance_to_stationary, measure_rate
from distrl.core.errors import RunError
from distrl.envs.channels.tables import read_channel


def switching(probability, seed=0, chains=1000):
    """Gives a reward of 1 in one of two states, and starts there. In the long run that is 0.5."""
    rng, rewarded = np.random.default_rng(seed), np.ones(chains, bool)
    while True:
        rewarded = rewarded ^ (rng.random(chains) < probability)
        yield rewarded


@pytest.mark.parametrize("period", [2, 11, 17, 31, 32])
def test_a_periodic_chain_is_within_its_error(period):
    rate = converged_rate(np.full(2, 5.0 * (step % period == 0)) for step in itertools.count())
    assert abs(rate.rate_bits - 5 / period) < rate.std_error < 2e-6


def test_a_chain_that_forgets_its_start_slowly_is_followed_for_longer():
    rate = converged_rate(switching(0.0005))
    assert rate.rate_bits == pytest.approx(0.5, abs=3 * rate.std_error)


def test_the_error_is_the_spread_of_repeated_measurements():
    rates = [converged_rate(switching(0.05, seed, chains=50)) for seed in range(40)]
    assert np.std([(rate.rate_bits - 0.5) / rate.std_error for rate in rates]) == pytest.approx(1, abs=0.3)


def test_a_rate_that_never_settles_is_withheld():
    with pytest.raises(RunError, match="does not forget its start"):
        converged_rate(np.full(2, 0.99995**step) for step in itertools.count())


def breaking(chance):
    """Noiseless until it breaks for good, so its capacity is 0."""
    law = [[[1 - chance, 0, chance], [0, 1 - chance, chance]], [[0, 0, 1]] * 2]
    return {"law": law, "next_state": [[[0, 0, 1]] * 2, [[1, 1, 1]] * 2]}


def test_a_channel_that_breaks_too_seldom_for_any_chain_to_show_it_gets_no_rate(monkeypatch):
    monkeypatch.setattr("distrl.capacity.rate._MAX_CHAINS", 16)
    model, _ = model_and_collector("ddpg-capacity", f"env_args.channel={breaking(1e-9)}", mode="eager")
    with pytest.raises(RunError, match="very small probabilities"):
        measure_rate(model.policy_snapshot())


def test_what_is_left_of_the_start_is_the_chance_that_the_channel_still_works():
    left = distance_to_stationary(read_channel(breaking(1e-4)), np.array([[1.0, 1], [0, 0]]), 5000)
    assert left == pytest.approx((1 - 1e-4) ** 5000, rel=1e-4)
