import numpy as np
import pytest

from distrl.core.rewards import RewardScale


def after(rewards, batch):
    scale = RewardScale()
    for start in range(0, len(rewards), batch):
        scale.add(rewards[start : start + batch])
        stored, scale = scale.state(), RewardScale()
        scale.load(stored)
    return scale


@pytest.mark.parametrize("batch", [32, 2048])
@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_scaled_rewards_do_not_depend_on_their_unit(batch, factor):
    rewards = np.random.default_rng(0).normal(size=10_000).astype(np.float32)
    plain, other = after(rewards, batch), after(rewards * factor, batch)
    np.testing.assert_allclose(other.scaled(rewards * factor), plain.scaled(rewards), rtol=1e-5)


@pytest.mark.parametrize("batch", [32, 2048])
@pytest.mark.parametrize("step", [0, 5000])
@pytest.mark.parametrize("nonzero_share", [1, 0.001])
def test_one_outlier_is_limited_and_does_not_set_the_unit(batch, step, nonzero_share):
    rewards = np.float32(np.random.default_rng(0).random(20_000) < nonzero_share)
    rewards[step] = 9999
    scale = after(rewards, batch)
    assert (scale.unit, scale.limit) == (1, 3)


@pytest.mark.parametrize("batch", [32, 2048])
def test_a_rare_large_reward_counts_in_full_once_it_has_come_again(batch):
    rewards = np.full(20_000, -0.01, np.float32)
    rewards[[3000, 15_000]] = 100
    prize, cost = after(rewards, batch).scaled(np.float32([100, -0.01]))
    assert prize / cost == pytest.approx(-10_000)


def test_a_penalty_that_is_common_in_the_first_batch_counts_in_full_at_once():
    rewards = np.full(2048, -1, np.float32)
    rewards[::25] = -100
    penalty, cost = after(rewards, 2048).scaled(np.float32([-100, -1]))
    assert penalty / cost == pytest.approx(100)


def test_two_outliers_in_a_small_first_batch_do_not_set_the_unit():
    rewards = np.ones(2000, np.float32)
    rewards[[3, 17]] = 9999
    assert after(rewards, 32).unit == 1
