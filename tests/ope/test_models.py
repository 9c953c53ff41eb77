"""The Q models, on problems with closed forms."""

import numpy as np
import pytest
import torch
from logged import Lake, cut_at_random, episodes_of, ope_summary, write_table

import distrl
from distrl.core.specs import Column
from distrl.ope.features import pooled
from distrl.ope.problem import backward_scan


def in_two_folds(logs, policy, gamma, model="fqe", estimators=("dm",)):
    torch.manual_seed(0)
    return ope_summary(logs, policy, estimators, gamma, 2, model)


def regulator_logs(count, length, has_probabilities):
    """x' = 0.9 x + a, which costs x^2. The logged action is normal around 0, with a deviation of 0.5."""
    rng = np.random.default_rng(0)
    action, x = rng.normal(0, 0.5, (count, length)), rng.normal(size=(count, length))
    for t in range(1, length):
        x[:, t] = 0.9 * x[:, t - 1] + action[:, t - 1]
    density = np.exp(-2 * action.ravel() ** 2) / np.sqrt(np.pi / 2) if has_probabilities else None
    return episodes_of([length] * count, x.ravel(), action.ravel(), -(x.ravel() ** 2), density, True)


def regulator_value(gain, noise, gamma, length):
    variance, value = 1.0, 0.0
    for t in range(length):
        value, variance = value - gamma**t * variance, (0.9 - gain) ** 2 * variance + noise**2
    return value


@pytest.mark.slow
def test_continuous_actions_converge_at_a_discount_of_099_with_the_defaults():
    logs = regulator_logs(300, 200, has_probabilities=False)
    summary = in_two_folds(logs, lambda x: torch.distributions.Normal(torch.tensor(-0.2 * x), 0.5), 0.99)
    assert summary["dm"]["v_target"] == pytest.approx(regulator_value(0.2, 0.5, 0.99, 200), rel=0.1)
    assert summary["dm"]["v_behavior"] < 2 * summary["dm"]["v_target"]
    assert summary["model"]["converged"]
    assert summary["dm"]["interval"] is None and "bound the Q model's bias" in summary["warnings"][0]


def test_q_regression_and_the_weights_take_densities():
    logs, truth = regulator_logs(8000, 4, has_probabilities=True), regulator_value(0.15, 0.4, 0.9, 4)

    def policy(x):
        return torch.distributions.Normal(torch.tensor(-0.15 * x), 0.4)

    summary = in_two_folds(logs, policy, 0.9, "regression", ["dm", "wis", "dr"])
    assert summary["dm"]["v_behavior"] < 1.3 * truth
    assert [summary[name]["v_target"] for name in ("dm", "wis", "dr")] == pytest.approx([truth] * 3, rel=0.08)


def test_one_step_episodes_count_and_the_actions_are_the_policys():
    """Action 0 earns x, and action 1 earns -x. Taking the better one earns E|x| = 1/2."""
    rng = np.random.default_rng(0)
    x, action = rng.uniform(-1, 1, 4000), rng.integers(2, size=4000)
    logs = episodes_of(np.ones(4000, int), x, action, np.where(action, -x, x), np.full(4000, 0.5))
    summary = in_two_folds(
        logs, lambda x: np.eye(3)[(x[:, 0] < 0).astype(int)], 0.99, estimators=["dm", "dr"]
    )
    assert [summary[name]["v_target"] for name in ("dm", "dr")] == pytest.approx([0.5, 0.5], abs=0.02)
    (low, high), (least, most) = (summary[name]["interval"] for name in ("dm", "dr"))
    assert low <= least < 0.5 < most <= high


@pytest.mark.parametrize(("unit", "offset", "payoff"), [(1, 1.7e9, 1e-9), (1e-9, 0, 1e9)])
def test_networks_tell_apart_timestamps_and_tiny_values_despite_an_outlier(unit, offset, payoff):
    """Action 1 earns in the second half of a minute, and action 0 in the first."""
    rng = np.random.default_rng(0)
    second, action = np.r_[rng.uniform(0, 60, 1999), 1e7], rng.integers(2, size=2000)
    reward = payoff * (action == (second > 30))
    logs = episodes_of(
        np.ones(2000, int), offset + unit * second, action, reward, np.full(2000, 0.5), False, float
    )
    summary = in_two_folds(logs, lambda x: (x[:, 0] > offset + 30 * unit) * 1, 0.9)
    assert summary["dm"]["v_target"] / payoff == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("model", ["fqe", "regression"])
def test_networks_look_beyond_an_early_truncation(model):
    """Each step earns 1, and is the last with a chance of 0.2. A third of the others end only the log."""
    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.2, 4000).clip(max=6)
    ones = np.ones(lengths.sum())
    logs = cut_at_random(
        episodes_of(lengths, rng.random(len(ones)), 0 * ones, ones, ones, lengths == 6), 1 / 3, rng
    )
    summary = in_two_folds(logs, lambda x: np.zeros(len(x)), 1.0, model)
    assert summary["dm"]["v_target"] == pytest.approx((1 - 0.8**6) / 0.2, rel=0.06)


@pytest.mark.slow
def test_continuous_actions_far_from_the_logged_ones_have_no_estimate():
    logs = regulator_logs(2000, 1, has_probabilities=False)
    near, far = (in_two_folds(logs, lambda x, at=at: np.full_like(x, at), 0.9) for at in (0.5, 2.5))
    assert near["dm"]["v_target"] == pytest.approx(-1, abs=0.1)
    assert far["dm"]["v_target"] is None and "lack 100% of the target's actions" in far["dm"]["unavailable"]


@pytest.mark.parametrize("noise", [0, 0.01], ids=["table", "networks"])
def test_a_value_that_grows_for_ever_is_withheld_as_not_converged(noise):
    """Action 0 earns 1 and never ends the episode. The target takes no other, and nothing is discounted."""
    rng = np.random.default_rng(0)
    lengths = np.array([*rng.integers(1, 8, 200), 9])
    action = np.zeros(lengths.sum())
    action[lengths.cumsum() - 1] = 1
    logs = episodes_of(
        lengths, rng.normal(0, noise, len(action)), action, 1 - action, np.full(len(action), 0.5)
    )
    summary = in_two_folds(logs, lambda x: np.tile([1.0, 0.0], (len(x), 1)), 1.0)
    assert not summary["model"]["converged"] and summary["dm"]["v_target"] is None
    assert "has not converged" in summary["warnings"][-1]


class Memorizer:
    """Gives 1 for an episode that it was fitted on, and otherwise minus the number of those."""

    def fit(self, steps):
        self.seen = np.unique(steps["episode"])

    def estimate_v(self, steps):
        return np.where(np.isin(steps["episode"], self.seen), 1, -len(self.seen))

    estimate_q = estimate_v


def test_every_episode_is_scored_by_a_model_that_saw_all_folds_but_its_own():
    lake, model = Lake(), Memorizer()
    logs = write_table("lake.csv", lake.log(lake.soft_best(0.5), 25, np.random.default_rng(0)))
    result = distrl.ope(logs, lambda state: lake.soft_best(0.5)[state], model=model)
    assert result.episodes["dm_v_target"].tolist() == [-20] * 25
    assert not hasattr(model, "seen")


def test_a_model_with_the_wrong_methods_or_results_is_named():
    logs = write_table("logs.csv", episodes_of([1] * 5, range(5), [0] * 5, [1] * 5))
    with pytest.raises(distrl.InputError, match="should be fqe, regression, or an object"):
        distrl.ope(logs, lambda state: 0, model="tree")
    model = Memorizer()
    model.estimate_q = lambda steps: np.zeros((len(steps["reward"]), 2))
    with pytest.raises(distrl.InputError, match=r"Memorizer.estimate_q should return 1 finite.*\(1, 2\)"):
        distrl.ope(logs, lambda state: 0, model=model)


@pytest.mark.parametrize("length", [1, 2, 7, 64])
def test_the_scan_matches_a_backward_loop(length):
    rng = np.random.default_rng(length)
    terms, carry = rng.normal(size=(3, length)), rng.random((3, length)) * (rng.random((3, length)) < 0.9)
    expected = terms.copy()
    for t in reversed(range(length - 1)):
        expected[:, t] += carry[:, t] * expected[:, t + 1]
    np.testing.assert_allclose(backward_scan(terms, carry), expected)


def test_a_large_image_is_summed_over_a_grid():
    image = np.random.default_rng(0).integers(256, size=(2, 48, 64, 3), dtype=np.uint8)
    expected = image.reshape(2, 16, 3, 16, 4, 3).sum((2, 4)).reshape(2, -1)
    np.testing.assert_array_equal(pooled(image, Column((48, 64, 3), "uint8")), expected)


def test_a_table_is_not_used_where_the_states_that_matter_occur_once():
    """Most contexts are 0 and earn nothing. In the others, action 1 earns 1."""
    rng = np.random.default_rng(0)
    x, action = rng.uniform(1, 2, 3000) * (rng.random(3000) < 0.15), rng.integers(2, size=3000)
    logs = episodes_of(np.ones(3000, int), x, action, (x > 0) * action, np.full(3000, 0.5))
    summary = in_two_folds(logs, lambda x: np.ones(len(x)), 0.9)
    assert summary["dm"]["v_target"] == pytest.approx((x > 0).mean(), abs=0.01)
