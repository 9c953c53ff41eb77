"""Estimates and intervals on FrozenLake, against dynamic programming."""

from dataclasses import replace

import numpy as np
import pytest
from logged import Lake, cut_at_random, episodes_of, ope_summary, write_table

import distrl
from distrl.ope.estimators import ESTIMATORS

LAKE = Lake()
BEHAVIOR, TARGET = LAKE.soft_best(0.1), LAKE.soft_best(0.05)


@pytest.fixture(scope="module")
def hundred():
    return [ope_summary(LAKE.log(BEHAVIOR, 2000, np.random.default_rng(seed)), TARGET) for seed in range(100)]


def test_two_thousand_episodes_give_the_value_within_five_percent():
    logs = write_table("lake.csv", LAKE.log(BEHAVIOR, 2000, np.random.default_rng(0)))
    summary = distrl.ope(logs, lambda state: TARGET[state]).summary
    assert (summary["time_limit"], summary["warnings"]) == (100, [])
    for name in ("dm", "dr"):
        assert summary[name]["v_target"] == pytest.approx(LAKE.value(TARGET), rel=0.05)
    assert LAKE.value(TARGET) > 1.2 * summary["dm"]["v_behavior"]


@pytest.mark.slow
def test_over_a_hundred_datasets_the_intervals_cover_the_truth_and_there_is_no_bias(hundred):
    truth = LAKE.value(TARGET)
    for name in ("dm", "dr"):
        shown = [one[name] for one in hundred if one[name]["interval"]]
        low, high = np.array([one["interval"] for one in shown]).T
        values = np.array([one["v_target"] for one in shown])
        assert ((low <= truth) & (truth <= high)).sum() >= 90
        assert (np.abs(values / truth - 1) < 0.05).sum() >= 88
        assert (high - low).mean() < 8 * values.std()
        assert values.mean() == pytest.approx(truth, rel=0.015)


def test_a_time_limit_ends_the_episode_for_both_values():
    logs = LAKE.log(BEHAVIOR, 20_000, np.random.default_rng(0), limit=20)
    summary = ope_summary(logs, TARGET)
    assert LAKE.value(TARGET, 20) < LAKE.value(TARGET) / 2
    assert summary["dm"]["v_behavior"] == pytest.approx(LAKE.value(BEHAVIOR, 20), rel=0.06)
    assert summary["dm"]["v_target"] == pytest.approx(LAKE.value(TARGET, 20), rel=0.06)


def test_episodes_that_all_terminate_at_one_step_have_that_horizon():
    logs = episodes_of([3] * 50, np.zeros(150), np.zeros(150), np.ones(150))
    assert ope_summary(logs, np.array([[1.0, 0.0]]), ["dm"], 0.5)["dm"]["v_target"] == pytest.approx(1.75)


def test_an_early_truncation_is_not_an_end():
    logs = episodes_of([2, 3, 4] * 20, np.zeros(180), np.zeros(180), np.ones(180), np.ones(180), True)
    summary = ope_summary(logs, np.array([[1.0, 0.0]]), ESTIMATORS, 0.5)
    assert summary["early_truncations"] == 40
    for name in ESTIMATORS:
        assert [summary[name]["v_behavior"], summary[name]["v_target"]] == pytest.approx([1.875] * 2), name


def test_episodes_that_are_cut_at_random_give_the_values_of_whole_ones():
    rng = np.random.default_rng(0)
    summary = ope_summary(cut_at_random(LAKE.log(BEHAVIOR, 10_000, rng), 0.02, rng), TARGET, ESTIMATORS)
    assert summary["dm"]["v_behavior"] == pytest.approx(LAKE.value(BEHAVIOR), rel=0.05)
    for name in ESTIMATORS:
        assert summary[name]["v_target"] == pytest.approx(LAKE.value(TARGET), rel=0.06), name


def test_intervals_cover_the_truth_where_the_logs_hold_few_of_the_rewards():
    """Of 10 actions that are logged evenly, the target's earns with a chance of 3%, and the others of 2%."""
    covered = []
    for rng in map(np.random.default_rng, range(50)):
        action = rng.integers(10, size=650)
        reward = rng.random(650) < 0.02 + 0.01 * (action == 0)
        logs = episodes_of(np.ones(650, int), 0 * action, action, reward, np.full(650, 0.1))
        summary = ope_summary(logs, np.eye(10)[:1])
        covered += [
            span[0] <= 0.03 <= span[1] for name in ("dm", "dr") if (span := summary[name]["interval"])
        ]
    assert len(covered) > 90 and np.mean(covered) >= 0.95


def test_without_probabilities_dm_is_the_same_and_the_others_say_why_not():
    logs = LAKE.log(BEHAVIOR, 300, np.random.default_rng(0))
    with_them, without = (ope_summary(one, TARGET) for one in (logs, replace(logs, log_prob=None)))
    assert without["dm"] == with_them["dm"] and without["dm"]["interval"]
    assert (without["dr"]["v_target"], without["dr"]["unavailable"]) == (
        None,
        "the logs have no action probabilities",
    )
    with pytest.raises(distrl.InputError, match="no estimate by wis: the logs have no action prob"):
        ope_summary(replace(logs, log_prob=None), TARGET, ["wis"])


def test_too_few_episodes_for_the_folds_are_refused_unless_no_model_is_needed():
    logs = LAKE.log(BEHAVIOR, 4, np.random.default_rng(0))
    with pytest.raises(distrl.InputError, match=r"too few episodes: 4, where 5 folds need 5.*--folds 4"):
        ope_summary(logs, TARGET)
    assert "only 4 episodes" in ope_summary(logs, TARGET, ["wis"])["warnings"][-1]


def test_a_reward_that_is_given_at_one_step_is_not_spread_over_the_others():
    rng, is_last = np.random.default_rng(0), np.arange(6000) % 30 == 29
    state, action = rng.integers(3, size=6000), rng.integers(2, size=6000)
    logs = episodes_of([30] * 200, state, action, is_last * action, np.full(6000, 0.5), True)
    summary = ope_summary(logs, np.tile([0.1, 0.9], (3, 1)), ["dm"], 0.9)
    assert summary["dm"]["v_target"] == pytest.approx(0.9**29 * 0.9, rel=1e-4)


@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e9, 0), (1, 1.7e9)])
def test_the_figures_follow_the_units_of_rewards_and_observations(unit, offset):
    logs = LAKE.log(BEHAVIOR, 500, np.random.default_rng(0))
    moved = replace(
        logs, reward=logs.reward * unit, obs={"obs": logs.obs["obs"].astype(float) * unit + offset}
    )
    plain = ope_summary(logs, TARGET, ESTIMATORS)
    found = ope_summary(
        moved, lambda x: TARGET[((x.reshape(-1) - offset) / unit).round().astype(int)], ESTIMATORS
    )
    for name in ESTIMATORS:
        figures = [[one[name]["v_target"], *one[name]["interval"]] for one in (found, plain)]
        assert np.divide(figures[0], unit) == pytest.approx(figures[1], rel=1e-6)
