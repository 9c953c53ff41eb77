import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from logged import episodes_of, write_table

import distrl

CHANCES = np.array([[0.2, 0.8], [0.6, 0.4]])


@pytest.fixture
def logs():
    """Each action in each of two states. The last earns 8, and the others 1, 2 and 4."""
    return write_table("logs.csv", episodes_of([1] * 4, [0, 0, 1, 1], [0, 1, 0, 1], [1, 2, 4, 8], [0.5] * 4))


def value(logs, policy, **options):
    return distrl.ope(logs, policy, estimators=["is"], **options).summary["is"]["v_target"]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "form",
    [np.asarray, np.ndarray.tolist, torch.tensor, lambda p: torch.distributions.Categorical(torch.tensor(p))],
)
def test_probabilities_read_the_same_in_every_form(logs, form, batched):
    def policy(state):
        return form(CHANCES[state])

    assert value(logs, policy, batched=batched) == pytest.approx((0.2 + 1.6 + 2.4 + 3.2) / 2)
    assert value(logs, policy, batched=batched, greedy=True) == pytest.approx((2 + 4) / 2)


def test_an_action_alone_is_taken_for_certain(logs):
    assert value(logs, lambda state: state) == pytest.approx((1 + 8) / 2)


def test_a_policy_with_state_is_reset_before_each_episode():
    class Alternating:
        def reset(self):
            self.turn = -1

        def act(self, observation):
            self.turn += 1
            return self.turn % 2

    logs = write_table("logs.csv", episodes_of([3, 2], [0] * 5, [0, 1, 0, 0, 1], [1] * 5, [1] * 5))
    assert value(logs, Alternating().act, gamma=1) == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda state: [1.5, 0.2], "do not add up to 1 at row 2"),
        (lambda state: [np.nan, 1], "gave NaN or infinity at row 2"),
        (lambda state: "left", "returned 'left'.*Return an action"),
        (lambda state: (1, None), r"returned \(1, None\)"),
        (lambda state: [0.5, 0.5] if state else 0, "answer for row 4 differs"),
        (lambda state: (1, 0.0), "has several parts"),
        (lambda state: 0.8, "whole numbers that lie close together"),
        (lambda state: {"left": 0.5, "right": 0.5}, r"should have \['0', '1'\]"),
        (7, "should be a run's directory, or a callable"),
    ],
)
def test_a_wrong_answer_is_named(logs, policy, message):
    with pytest.raises(distrl.InputError, match=message):
        value(logs, policy)


def test_a_policys_own_error_shows_its_lines(logs):
    with pytest.raises(distrl.RunError, match=r"(?s)policy '<lambda>' failed.*ZeroDivisionError"):
        value(logs, lambda state: 1 // 0)


def test_probabilities_by_key_go_by_their_keys(logs):
    assert value(logs, lambda state: {1: 0.8, 0: 0.2}) == pytest.approx((0.2 + 1.6 + 0.8 + 6.4) / 2)


def test_whole_numbers_are_continuous_if_they_lie_far_apart_or_the_space_says_so(logs):
    prices = write_table("prices.csv", episodes_of([1, 1], [0, 0], [1000, 30_000], [1, 2], [1e-4] * 2))
    for table, options in ((prices, {}), (logs, {"action_space": Box(0, 1, (1,))})):
        with pytest.raises(distrl.InputError, match="no density for its continuous actions"):
            value(table, lambda state: 1.0, **options)
