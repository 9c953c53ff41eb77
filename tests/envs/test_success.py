"""Success and the info at an episode's end, from every kind of batch to the learner's means."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from levelled_envs import KINDS, open_rollout

from distrl.core.episode_stats import RecentEpisodes
from distrl.core.fragment import UNKNOWN_SUCCESS
from distrl.envs.info import InfoSums, batched_success, drain_means, success_of, success_rate
from distrl.envs.tensor_info import TensorInfoSums, tensor_success
from distrl.learner.batch import BatchCounter


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.gpu] * ("GPU" in kind)) for kind in KINDS]
)
def test_every_third_episode_is_a_success_whatever_steps_it(kind):
    with closing(open_rollout(kind)) as rollout:
        fragment = rollout.collect()
        by_step, by_episode = drain_means(rollout.info, rollout.final_info)
    np.testing.assert_array_equal(fragment["episode_success"], fragment["terminated"][fragment.done])
    assert RecentEpisodes().add(fragment, [0]).success_rate == pytest.approx(1 / 3)
    assert by_step == pytest.approx({"age": 2, "is_success": 1 / 3})
    assert by_episode == pytest.approx({"age": 3, "is_success": 1 / 3})


@pytest.mark.parametrize("kind", ["single", "vector form", "vector, same step"])
@pytest.mark.parametrize(("key", "rate"), [("success", pytest.approx(1 / 3)), ("won", None)])
def test_an_episode_that_does_not_say_is_a_failure_if_another_does(kind, key, rate):
    with closing(open_rollout(kind, "env_args.only_wins=true", f"env_args.key={key}")) as rollout:
        assert RecentEpisodes().add(rollout.collect(), [0]).success_rate == rate


def test_success_stays_with_its_episode_where_views_look_beyond_a_fragment():
    keys = (
        "ppo.rollout_length=4",
        "views.next={column: obs, shift: 2}",
        "network.encoder=toy_networks:Listener",
    )
    with closing(open_rollout("single", *keys)) as rollout:
        for fragment in (rollout.collect() for _ in range(6)):
            np.testing.assert_array_equal(fragment["episode_success"], fragment["terminated"][fragment.done])


def test_forgetting_leaves_out_the_episodes_that_were_under_way():
    with closing(open_rollout("single", "ppo.rollout_length=10")) as rollout:
        counter, before = BatchCounter(), rollout.collect()
        assert counter.add(before, [before]).recent.success_rate == pytest.approx(1 / 3)
        rollout.call("set_level", [1])  # one step into the fourth episodes, which are successes
        counter.forget_before(1)
        after = replace(rollout.collect(), version=1)
    assert counter.add(before, [before]).recent is None  # as one that was still on its way
    assert after["episode_success"].any()
    assert counter.add(after, [after]).recent == (3, 3, 8, False, 0)


@pytest.mark.parametrize("rate", [0.5, torch.tensor([0.0, 1.0])], ids=["number", "tensor"])
def test_a_rate_that_a_simulator_logs_as_is_success_stays_a_metric(rate):
    sums, into, flags = TensorInfoSums(torch.device("cpu")), (InfoSums(), InfoSums()), torch.zeros(2).bool()
    sums.add({"log": {"is_success": rate}}, ~flags, flags, flags)
    sums.drain(*into)
    assert drain_means(*into)[0] == {"is_success": 0.5}


VALUES = [(True, 1), (np.float32(0), 0), (0.25, 0.25), (7, 1), (-1, 0), (np.nan, UNKNOWN_SUCCESS)]


@pytest.mark.parametrize(("value", "expected"), VALUES)
def test_any_number_is_read_alike_alone_in_an_array_and_in_a_tensor(value, expected):
    column = np.full((2, 1), value)
    for one in (value, column[0], torch.as_tensor(value)):
        assert success_of({"is_success": one, "success": 0.5}) == expected
    assert batched_success({"success": column}, 2).tolist() == [expected] * 2
    for one in (column, torch.as_tensor(column)):
        assert tensor_success({"success": one}, torch.zeros(2)).tolist() == [expected] * 2


@pytest.mark.parametrize("value", [None, "yes", {"left": True}, np.ones(3), [True, [False]]], ids=repr)
def test_what_is_not_one_number_says_nothing_about_success(value):
    assert success_of({"success": value}) == UNKNOWN_SUCCESS
    assert batched_success({"success": value}, 4) is None


def test_the_rate_is_unknown_until_an_episode_says():
    assert success_rate([]) is success_rate([UNKNOWN_SUCCESS]) is None
    assert success_rate([1, 0, UNKNOWN_SUCCESS, 1]) == 0.5
