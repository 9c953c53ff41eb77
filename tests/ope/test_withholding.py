"""What the logs cannot support has no value, or no interval, wherever it would be shown."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from logged import Lake, episodes_of, ope_summary, write_table

import distrl
from distrl.cli.ope_output import as_text, ranked, write_episodes
from distrl.ope.estimators import ESTIMATORS

LAKE = Lake()
FIGURES = ("v_target", "v_delta", "v_gain", "interval", "delta_interval")


def decisions(count=2000, states=3, has_probabilities=True, unit=1.0):
    """Only the actions 0 and 1 are taken, and both earn about one unit."""
    rng = np.random.default_rng(0)
    columns = rng.integers(states, size=count), rng.integers(2, size=count), unit * rng.normal(1, 0.2, count)
    return episodes_of(np.ones(count, int), *columns, np.full(count, 0.5) if has_probabilities else None)


def is_withheld(summary, names=ESTIMATORS):
    return all(summary[name][key] is None for name in names for key in FIGURES)


@pytest.mark.parametrize("has_probabilities", [True, False])
@pytest.mark.parametrize("states", [3, 10**6], ids=["table", "networks"])
def test_an_action_that_the_logs_never_take_has_no_estimate_anywhere(states, has_probabilities):
    logs = write_table("logs.csv", decisions(600, states, has_probabilities))
    result = distrl.ope(logs, lambda state: 2, folds=2)
    assert is_withheld(result.summary) and "the logs lack" in result.summary["dm"]["unavailable"]
    write_episodes(Path("each.csv"), [result])
    rows = list(csv.DictReader(Path("each.csv").read_text().splitlines()))
    assert {cell for row in rows for name, cell in row.items() if name.startswith(ESTIMATORS)} == {""}
    shown = as_text([result.summary])
    assert "No estimate by dm" in shown and not re.search(r"^ +dm", shown, re.M)


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_the_share_of_actions_that_the_logs_lack_is_measured(has_probabilities):
    logs = LAKE.log(np.tile([0.5, 0.25, 0.25, 0], (16, 1)), 2000, np.random.default_rng(0))
    logs = logs if has_probabilities else replace(logs, log_prob=None)
    summary = ope_summary(logs, np.tile([0.2, 0.2, 0.2, 0.4], (16, 1)), ESTIMATORS)
    assert summary["diagnostics"]["unsupported_share"] == pytest.approx(0.4, abs=0.02) and is_withheld(
        summary
    )
    assert ope_summary(logs, np.tile([0.2, 0.4, 0.4, 0], (16, 1)))["diagnostics"]["unsupported_share"] < 0.02


@pytest.mark.parametrize("step", [0, 7])
def test_an_action_that_the_logs_lack_at_one_step_of_many_has_no_estimate(step):
    state, action = np.arange(9000) % 30 == step, np.arange(9000) // 30 % 2
    logs = episodes_of([30] * 300, state, action * ~state, np.ones(9000), np.where(state, 1, 0.5))
    assert is_withheld(ope_summary(logs, np.array([[0.5, 0.5], [0.1, 0.9]]), ESTIMATORS))


def test_a_seldom_taken_action_that_the_logs_lack_leaves_values_but_no_interval():
    summary = ope_summary(decisions(), np.tile([0.49, 0.49, 0.02], (3, 1)), ESTIMATORS)
    for name in ESTIMATORS:
        assert summary[name]["v_target"] == pytest.approx(1, abs=0.04)
        assert summary[name]["interval"] is None and "about 2.0% of its" in summary[name]["no_interval"]


def test_one_action_among_a_hundred_is_supported_if_it_was_logged_often():
    action = np.random.default_rng(0).integers(100, size=20_000)
    logs = episodes_of(np.ones(20_000, int), 0 * action, action, action, np.full(20_000, 0.01))
    summary = ope_summary(logs, np.eye(100)[[7]], ESTIMATORS)
    assert summary["warnings"] == [] and summary["wis"]["v_target"] == pytest.approx(7)


def test_weights_that_rest_on_a_few_episodes_give_no_estimate_but_the_table_does():
    policy = LAKE.soft_best(0.1)
    summary = ope_summary(LAKE.log(LAKE.soft_best(0.6), 1000, np.random.default_rng(0)), policy, ESTIMATORS)
    assert is_withheld(summary, ESTIMATORS[1:]) and "of 1,000 episodes" in summary["dr"]["unavailable"]
    assert summary["dm"]["interval"][0] < LAKE.value(policy) < summary["dm"]["interval"][1]


def test_probabilities_that_the_logged_actions_contradict_give_no_weights():
    summary = ope_summary(
        replace(decisions(), log_prob=np.full(2000, np.log(0.4))), np.full((3, 2), 0.5), ESTIMATORS
    )
    assert is_withheld(summary, ESTIMATORS[1:]) and "than action_prob says" in summary["is"]["unavailable"]
    assert summary["dm"]["v_target"] == pytest.approx(1, abs=0.02)


def test_a_model_that_the_weights_contradict_is_withheld():
    class Gloomy:
        estimate_q = estimate_v = staticmethod(lambda steps: np.zeros(len(steps["reward"])))

    summary = ope_summary(decisions(), np.full((3, 2), 0.5), ["dm"], model=Gloomy())
    assert is_withheld(summary, ["dm"]) and "contradict the Q model" in summary["warnings"][0]


def test_a_table_has_no_interval_of_its_own_where_the_observation_hides_the_state():
    """The second step rewards the first action, which nothing shows. The table says 1/2 for a true 0.9."""
    action, time = np.random.default_rng(0).integers(2, size=2000), np.arange(2000) % 2
    summary = ope_summary(
        episodes_of([2] * 1000, time, action, time * np.roll(action, 1)), np.tile([0.1, 0.9], (2, 1))
    )
    assert summary["dm"]["interval"] is None


def test_equal_returns_give_no_interval():
    summary = ope_summary(decisions(100, unit=0), np.full((3, 2), 0.5), ESTIMATORS)
    assert [(summary[name]["v_target"], summary[name]["interval"]) for name in ESTIMATORS] == [(0, None)] * 5


def test_truncations_that_depend_on_the_state_leave_no_estimate():
    """The log stops whenever a die shows 6, so nothing says what follows a 6."""
    dice = np.random.default_rng(0).integers(1, 7, (300, 10))
    is_logged = (dice == 6).cumsum(1) - (dice == 6) == 0
    ones = np.ones(is_logged.sum())
    logs = episodes_of(is_logged.sum(1), dice[is_logged], 0 * ones, ones, ones, True)
    summary = ope_summary(logs, np.tile([1.0, 0.0], (7, 1)), ESTIMATORS)
    assert is_withheld(summary) and summary["dm"]["v_behavior"] is None
    assert "mark them as terminated" in as_text([summary | {"dataset": "logs", "policy": "p"}])


def still_open(lengths, is_open, obs=0):
    """Each step earns 1."""
    ones = np.ones(sum(lengths))
    return replace(episodes_of(lengths, obs * ones, 0 * ones, ones, ones, True), is_open=np.array(is_open))


@pytest.mark.parametrize("whole", [0, 1])
def test_episodes_that_are_still_open_give_a_value_only_where_the_discount_hides_their_rest(whole):
    logs = still_open([20] * 50 + [30] * whole, [True] * 50 + [False] * whole)
    far, near = (ope_summary(logs, np.eye(2)[:1], ESTIMATORS, gamma) for gamma in (0.95, 0.5))
    assert is_withheld(far) and far["dm"]["v_behavior"] is None and "follows step" in far["warnings"][0]
    assert [near[name]["v_target"] for name in ESTIMATORS] == pytest.approx([2] * 5, rel=1e-4)


def test_a_recordings_open_episodes_may_be_in_other_states_but_a_tables_may_not():
    logs = still_open([10] * 200 + [5] * 50, np.arange(250) >= 200, np.arange(2250) >= 2000)
    assert is_withheld(ope_summary(logs, np.eye(2)[[0, 0]], ["wis"], 1), ["wis"])
    summary = ope_summary(replace(logs, is_stop_independent=True), np.eye(2)[[0, 0]], ["wis"], 1)
    assert summary["wis"]["v_target"] == pytest.approx(10)


def test_a_policy_without_an_estimate_is_left_out_of_the_ranking():
    lost, known = (
        ope_summary(decisions(), np.eye(3)[[action] * 3]) | {"dataset": "logs", "policy": name}
        for name, action in (("lost", 2), ("known", 0))
    )
    assert ranked([lost, known]) == {"ranked_by": "dm", "ranking": [known], "unranked": [lost]}
    assert "Not ranked, for lack of an estimate: lost." in as_text([lost, known])
    assert ranked([lost, lost])["ranked_by"] is None and "no ranking" in as_text([lost, lost])


@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e9, 0), (1, 40_000_000)])
def test_printed_figures_keep_the_digits_that_tell_an_intervals_ends_apart(unit, offset):
    logs = decisions(unit=unit)
    summary = ope_summary(replace(logs, reward=logs.reward + offset), np.full((3, 2), 0.5), ["wis"])
    (line,) = re.findall(r"^ +wis .*", as_text([summary | {"dataset": "logs", "policy": "p"}]), re.M)
    _, _, low, _, high, *_ = line.replace(",", "").split()
    assert [float(low), float(high)] == pytest.approx(summary["wis"]["interval"], abs=0.002 * unit, rel=0)
