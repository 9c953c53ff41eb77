"""Estimates, intervals and warnings on FrozenLake, against dynamic programming."""

from dataclasses import replace

import numpy as np
import pytest
from logged import GAMMA, Lake, episodes_of, write_table

import distrl
from distrl.offline.callables import callable_target
from distrl.offline.judgement import Method, judge

LAKE = Lake()
BEHAVIOR, TARGET = LAKE.soft_best(0.1), LAKE.soft_best(0.05)


def judged(logs, policy, estimators=("dm", "dr"), gamma=GAMMA):
    target = callable_target(policy.__getitem__, logs, False, True, lambda share: None)
    return judge(target, Method(estimators, gamma, 5, "fqe", 0), lambda share: None).summary


@pytest.fixture(scope="module")
def hundred():
    return [judged(LAKE.log(BEHAVIOR, 2000, np.random.default_rng(seed)), TARGET) for seed in range(100)]


def test_two_thousand_episodes_give_the_value_within_five_percent():
    logs = write_table("lake.csv", LAKE.log(BEHAVIOR, 2000, np.random.default_rng(0)))
    summary = distrl.ope(logs, lambda state: TARGET[state]).summary
    assert (summary["time_limit"], summary["warnings"]) == (100, [])
    for name in ("dm", "dr"):
        assert summary[name]["v_target"] == pytest.approx(LAKE.value(TARGET), rel=0.05)
    assert LAKE.value(TARGET) > 1.2 * summary["dm"]["v_behavior"]


def test_over_a_hundred_datasets_the_intervals_cover_the_truth_and_there_is_no_bias(hundred):
    truth = LAKE.value(TARGET)
    for name in ("dm", "dr"):
        low, high = np.array([one[name]["interval"] for one in hundred]).T
        values = np.array([one[name]["v_target"] for one in hundred])
        assert ((low <= truth) & (truth <= high)).sum() >= 88
        assert (np.abs(values / truth - 1) < 0.05).sum() >= 88
        assert (high - low).mean() < 6 * values.std()
        assert values.mean() == pytest.approx(truth, rel=0.015)


def test_a_time_limit_ends_the_episode_for_both_values():
    logs = LAKE.log(BEHAVIOR, 20_000, np.random.default_rng(0), limit=20)
    summary = judged(logs, TARGET)
    assert LAKE.value(TARGET, 20) < LAKE.value(TARGET) / 2
    assert summary["dm"]["v_behavior"] == pytest.approx(LAKE.value(BEHAVIOR, 20), rel=0.06)
    assert summary["dm"]["v_target"] == pytest.approx(LAKE.value(TARGET, 20), rel=0.06)


def test_episodes_that_all_terminate_at_one_step_have_that_horizon():
    logs = episodes_of([3] * 50, np.zeros(150), np.zeros(150), np.ones(150))
    assert judged(logs, np.array([[1.0, 0.0]]), ["dm"], 0.5)["dm"]["v_target"] == pytest.approx(1.75)


def test_episodes_that_were_cut_short_are_counted_in_a_warning():
    logs = episodes_of([2, 3, 4] * 20, np.zeros(180), np.zeros(180), np.ones(180), np.ones(180), True)
    assert "40 episodes were truncated" in judged(logs, np.array([[1.0, 0.0]]))["warnings"][0]


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_an_action_that_the_logs_never_take_is_the_share_that_is_warned_of(has_probabilities):
    logs = LAKE.log(np.tile([0.5, 0.25, 0.25, 0], (16, 1)), 2000, np.random.default_rng(0))
    logs = logs if has_probabilities else replace(logs, log_prob=None)
    summary = judged(logs, np.tile([0.2, 0.2, 0.2, 0.4], (16, 1)))
    assert summary["diagnostics"]["unsupported_share"] == pytest.approx(0.4, abs=0.02)
    assert "barely support 40%" in summary["warnings"][0]
    assert judged(logs, np.tile([0.2, 0.4, 0.4, 0], (16, 1)))["diagnostics"]["unsupported_share"] < 0.02


def test_weights_that_rest_on_a_few_episodes_are_warned_of():
    logs = LAKE.log(LAKE.soft_best(1.0), 300, np.random.default_rng(0))
    assert "of 300 episodes, so the values and intervals of dr" in judged(logs, TARGET)["warnings"][0]


def test_without_probabilities_dm_is_the_same_and_the_others_say_why_not():
    logs = LAKE.log(BEHAVIOR, 300, np.random.default_rng(0))
    with_them, without = (judged(one, TARGET) for one in (logs, replace(logs, log_prob=None)))
    assert without["dm"] == with_them["dm"]
    assert (without["dr"]["v_target"], without["dr"]["unavailable"]) == (
        None,
        "the logs have no action probabilities",
    )
    with pytest.raises(distrl.InputError, match="no estimate by wis: the logs have no action prob"):
        judged(replace(logs, log_prob=None), TARGET, ["wis"])


def test_too_few_episodes_for_the_folds_are_refused_unless_no_model_is_needed():
    logs = LAKE.log(BEHAVIOR, 4, np.random.default_rng(0))
    with pytest.raises(distrl.InputError, match=r"too few episodes: 4, where 5 folds need 5.*--folds 4"):
        judged(logs, TARGET)
    assert "only 4 episodes" in judged(logs, TARGET, ["wis"])["warnings"][-1]


def test_a_reward_that_is_paid_at_one_step_is_not_spread_over_the_others():
    rng, is_last = np.random.default_rng(0), np.arange(6000) % 30 == 29
    state, action = rng.integers(3, size=6000), rng.integers(2, size=6000)
    logs = episodes_of([30] * 200, state, action, is_last * action, np.full(6000, 0.5), True)
    summary = judged(logs, np.tile([0.1, 0.9], (3, 1)), ["dm"], 0.9)
    assert summary["dm"]["v_target"] == pytest.approx(0.9**29 * 0.9, rel=1e-4)


@pytest.mark.parametrize(
    ("step", "words"), [(0, "90% of the target's first"), (7, "90% of the target's episodes")]
)
def test_an_unlogged_action_at_one_step_of_many_is_warned_of(step, words):
    state = np.arange(9000) % 30 == step
    logs = episodes_of([30] * 300, state, np.zeros(9000), np.ones(9000), np.ones(9000))
    assert words in judged(logs, np.array([[1.0, 0.0], [0.1, 0.9]]))["warnings"][0]


def test_a_model_that_the_weights_contradict_is_warned_of():
    class Gloomy:
        estimate_q = estimate_v = staticmethod(lambda steps: np.zeros(len(steps["reward"])))

    logs = write_table("lake.csv", LAKE.log(BEHAVIOR, 300, np.random.default_rng(0)))
    (warning,) = distrl.ope(logs, TARGET.__getitem__, estimators="dm", model=Gloomy(), batched=True).summary[
        "warnings"
    ]
    assert "the Q model is biased" in warning
