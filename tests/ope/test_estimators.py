import numpy as np
import pytest
from logged import episodes_of, write_table

import distrl
from distrl.ope.estimators import self_normalized_sum, weighted_sum
from distrl.ope.intervals import RESAMPLES, Bootstrap
from distrl.ope.problem import log_weights


class Given:
    """Q is 1 and 3 for the two actions in state 0, and 2 and 0 in state 1."""

    table = np.array([[1.0, 3.0], [2.0, 0.0]])

    def estimate_q(self, steps):
        return self.table[steps["obs"][:, 0].astype(int), steps["action"]]

    def estimate_v(self, steps):
        return (self.table[steps["obs"][:, 0].astype(int)] * steps["target_probs"]).sum(1)


def test_every_estimator_matches_an_example_worked_out_on_paper():
    """gamma is 1/2. The target takes (1/4, 3/4) in state 0 and (1/2, 1/2) in state 1, so V is 5/2 and 1.

    episode  state  action  reward  logged  ratio  weight  r + V'/2 - Q
    A        0      1       1       1/2     3/2    3/2     1 + 1/2 - 3 = -3/2
    A        1      0       4       1/4     2      3       4 - 2       =  2
    B        0      0       2       1/2     1/2    1/2     2 - 1       =  1

    The weights add up to 2 at the first step, and to 3 + 1/2 at the second, where B keeps its last.
    """
    logs = episodes_of([2, 1], [0, 1, 0], [1, 0, 0], [1, 4, 2], [1 / 2, 1 / 4, 1 / 2])
    policy = {0: [1 / 4, 3 / 4], 1: [1 / 2, 1 / 2]}.get
    result = distrl.ope(write_table("logs.csv", logs), policy, gamma=0.5, model=Given())
    behavior = (3 + 2) / 2
    expected = {
        "dm": 5 / 2,
        "is": ((3 / 2 * 1 + 3 * 4 / 2) + 1 / 2 * 2) / 2,
        "wis": (3 / 2 * 1 + 1 / 2 * 2) / 2 + (3 * 4 / 2) / (7 / 2),
        "dr": 5 / 2 + ((3 / 2 * -3 / 2 + 3 * 2 / 2) + 1 / 2 * 1) / 2,
        "wdr": 5 / 2 + (3 / 2 * -3 / 2 + 1 / 2 * 1) / 2 + (3 * 2 / 2) / (7 / 2),
    }
    for name, value in expected.items():
        found = [result.summary[name][key] for key in ("v_behavior", "v_target", "v_gain", "v_delta")]
        assert found == pytest.approx([behavior, value, value / behavior, value - behavior]), name
        assert result.episodes[f"{name}_v_target"].mean() == pytest.approx(value)
    assert result.episodes["is_v_gain"] == pytest.approx([7.5 / 3, 1 / 2])
    diagnostics = result.summary["diagnostics"]
    assert diagnostics["effective_sample_size"] == pytest.approx(3.5**2 / (9 + 1 / 4))
    assert diagnostics["largest_weight"] == pytest.approx(3)


@pytest.mark.parametrize("rewards", [[-4, -2], [-1, 1]])
def test_there_is_no_ratio_to_a_return_that_is_not_positive(rewards):
    logs = write_table("logs.csv", episodes_of([1, 1], [0, 0], [0, 1], rewards, [0.5, 0.5]))
    found = distrl.ope(logs, lambda observation: 1, estimators="is").summary["is"]
    assert (found["v_gain"], found["v_delta"]) == (None, pytest.approx(1))


def naive_normalized(lengths, ratios, terms, gamma, counts):
    starts, total = np.cumsum(lengths) - lengths, 0.0
    weights = [np.cumprod(ratios[start : start + n]) for start, n in zip(starts, lengths, strict=True)]
    for t in range(max(lengths)):
        now = counts * [one[min(t, len(one) - 1)] for one in weights]
        at_t = [terms[start + t] if t < n else 0 for start, n in zip(starts, lengths, strict=True)]
        total += gamma**t * (now @ at_t) / now.sum() if now.sum() else 0
    return total


@pytest.mark.parametrize("seed", range(8))
def test_self_normalised_sums_and_their_resamples_match_a_loop(seed):
    rng = np.random.default_rng(seed)
    lengths, gamma = rng.integers(1, rng.choice([3, 30, 1200]), 7), rng.choice([0.0, 0.9, 1.0])
    steps = lengths.sum()
    ratios = rng.lognormal(0, 0.3, steps) * (rng.random(steps) > 0.3 / lengths.max())
    logs = episodes_of(lengths, np.zeros(steps), np.zeros(steps), rng.normal(size=steps))
    bootstrap = Bootstrap(logs, rng)
    with np.errstate(divide="ignore"):
        weights = log_weights(logs, np.log(ratios))
    found = self_normalized_sum(bootstrap, gamma**logs.time, logs.reward, weights, logs.is_last)
    assert found.value == pytest.approx(naive_normalized(lengths, ratios, logs.reward, gamma, np.ones(7)))
    for resample in (0, RESAMPLES - 1):
        counts = bootstrap.counts[resample, bootstrap.group]
        expected = naive_normalized(lengths, ratios, logs.reward, gamma, counts)
        assert found.resampled[resample] == pytest.approx(expected)


@pytest.mark.parametrize("log_ratio", [-2.0, 2.0])
def test_weights_far_beyond_floating_point_leave_every_figure_finite(log_ratio):
    rng, steps = np.random.default_rng(0), 10 * 3000
    logs = episodes_of([3000] * 10, np.zeros(steps), np.zeros(steps), np.ones(steps))
    bootstrap, weights = Bootstrap(logs, rng), log_weights(logs, rng.normal(log_ratio, 3, steps))
    assert np.isfinite(weighted_sum(bootstrap, np.ones(steps), logs.reward, weights).resampled).all()
    normalized = self_normalized_sum(bootstrap, np.ones(steps), logs.reward, weights, logs.is_last)
    assert [normalized.value, *normalized.resampled] == pytest.approx([3000] * (RESAMPLES + 1))


def test_resampling_many_episodes_in_groups_gives_the_standard_error_of_their_mean():
    rng, count = np.random.default_rng(0), 50_000
    logs = episodes_of(
        np.ones(count, int), np.zeros(count), np.zeros(count), np.sort(rng.normal(0, 3, count))
    )
    resampled = Bootstrap(logs, rng).mean(logs.reward).resampled
    assert resampled.std() == pytest.approx(3 / np.sqrt(count), rel=0.1)


def test_a_return_that_is_zero_but_for_rounding_has_no_ratio():
    logs = write_table("logs.csv", episodes_of([3] * 4, [0] * 12, [0] * 12, [0.1, 0.2, -0.3] * 4, [0.5] * 12))
    result = distrl.ope(logs, lambda observation: 0, estimators="is", gamma=1)
    assert result.summary["is"]["v_behavior"] > 0 and result.summary["is"]["v_gain"] is None
    assert np.isnan(result.episodes["is_v_gain"]).all()


def test_wis_is_withheld_when_no_episode_has_weight_left():
    logs = write_table("logs.csv", episodes_of([4] * 3, [0] * 12, [0, 1, 0, 0] * 3, [-1] * 12, [0.5] * 12))
    found = distrl.ope(logs, lambda observation: 0, estimators="wis", gamma=1).summary["wis"]
    assert found["v_target"] is None and "an effective 0.0 of 3 episodes" in found["unavailable"]
