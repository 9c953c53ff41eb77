import gymnasium as gym
import numpy as np
import pytest
from builders import mean_return, model_and_collector
from gymnasium import spaces
from toy_envs import TAXI

import distrl
from distrl.agent.policy import load_checkpoint
from distrl.envs.masks import MaskReader
from distrl.envs.results import StepError
from distrl.envs.spaces import describe

NESTED = spaces.Dict(aim=spaces.Box(0, 1), move=spaces.MultiDiscrete([2, 3]), say=spaces.Discrete(2))


def read(mask):
    return MaskReader(describe(spaces.Discrete(1), NESTED).action).listed([mask])[0].tolist()


@pytest.mark.parametrize(
    "mask",
    [
        np.int8([0, 1, 1, 0, 1, 1, 1]),
        [False, True, True, False, True, True, True],
        ([0, 1], [1, 0, 1], [1.0, 1.0]),
        (None, ([0, 1], [1, 0, 1]), None),
        {"say": None, "aim": None, "move": (np.int8([0, 1]), np.int8([1, 0, 1]))},
    ],
)
def test_a_mask_may_be_flat_by_branch_or_nested_as_gymnasium_has_it(mask):
    assert read(mask) == [False, True, True, False, True, True, True]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1, 0, 0, 0, 1, 1], "forbids every action of branch 1"),
        ([1, 1, 1], r"one value for each of the 2 \+ 3 \+ 2"),
        (None, "one value for each"),
        ([0, -np.inf, 0, 0, 0, 0, 0], "holds -inf; use 1 for a legal action"),
    ],
)
def test_a_wrong_mask_is_refused(mask, message):
    with pytest.raises(StepError, match=message):
        read(mask)


@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_no_forbidden_action_is_taken_in_training_or_evaluation(source):
    distrl.train(env="toy_envs:Strict", env_args={"source": source}, steps=1, actors=1, run_dir="run")
    assert load_checkpoint("run", "latest").config.action_mask == source
    assert mean_return("run") == 5


def test_the_entropy_is_that_of_the_legal_actions():
    model, rollout = model_and_collector("env=toy_envs:Strict", "ppo={learning_rate: 0, epochs: 1}")
    assert model.update(rollout.collect())["entropy"] == pytest.approx(np.log(2), abs=1e-3)


def test_a_loaded_policy_that_is_given_no_mask_refuses_to_guess():
    policy = distrl.load_policy(distrl.train(env=TAXI, steps=1, actors=1).dir)
    observation, _ = gym.make(TAXI).reset(seed=0)
    assert [policy.act(observation, action_mask=only) for only in np.eye(6)] == list(range(6))
    with pytest.raises(distrl.InputError, match=r"policy.act\(observation, info\)"):
        policy.act(observation)
