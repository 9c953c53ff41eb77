"""A search on copies sees all of an environment's state, so what the observations leave out is refused."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import searched_envs
from builders import model_and_collector, resolve

from distrl import DistrlError, InputError
from distrl.agent.policy import Policy
from distrl.evaluation.episodes import evaluate

HIDDEN = "state that its observations do not show"


def start(env, arguments=""):
    return resolve("algorithm=alphazero", f"env={env}", f"env_args={{{arguments}}}")[0]


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        *(f"shows: noise, source: {source}" for source in ("np_random", "python", "numpy", "torch")),
        *(f"source: {source}" for source in ("own", "constructor", "count")),
        "shows: hint",
        "tossed: 3, length: 9",
        "shows: noise, tossed: 1, length: 3",
    ],
)
def test_a_coin_that_no_observation_shows_is_refused(arguments):
    with pytest.raises(InputError, match=f"{HIDDEN}: .* another reward .* Show it in the observation"):
        start("searched_envs:Secret", arguments)


def test_blackjack_is_refused_for_the_dealers_second_card():
    with pytest.raises(InputError, match=HIDDEN):
        start("Blackjack-v1")


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        *(("searched_envs:Secret", f"shows: {shows}") for shows in ("coin", "clear hint", "sign")),
        ("searched_envs:Sampled", ""),
        ("FrozenLake-v1", ""),
    ],
)
def test_chance_that_is_shown_or_still_to_come_is_accepted(env, arguments):
    assert start(env, arguments).env == env


def test_a_secret_that_only_a_trained_network_reaches_stops_training_eval_and_search():
    model, rollout = model_and_collector(
        "algorithm=alphazero", "env=searched_envs:Door", "envs_per_actor=1", mode="eager"
    )
    untrained = model.policy_snapshot()
    (bias,) = (name for name, one in untrained.policy.items() if one.shape == (2,) and "bias" in name)
    walking = replace(untrained, policy=untrained.policy | {bias: np.float32([-9, 9])})

    with pytest.raises(DistrlError, match=HIDDEN):
        evaluate(walking, 1, 0, False, None)
    assert evaluate(walking, 20, 0, False, None, simulations=0).mean_return == pytest.approx(0.74, abs=0.3)

    env = searched_envs.Door()
    env.reset(seed=0)
    with closing(Policy(walking, False, 0)) as policy, pytest.raises(InputError, match=HIDDEN):
        policy.search(env)

    rollout.collect()
    rollout._acting.load(walking.policy)
    rollout._self_play._steps = rollout._self_play._next_check - 1
    with pytest.raises(InputError, match=HIDDEN):
        rollout.collect()
