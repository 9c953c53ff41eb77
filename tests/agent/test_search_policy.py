"""`policy.search`, with networks that know nothing, so that all it finds comes from looking ahead."""

import functools
import random
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import searched_envs
from builders import model_and_collector, resolve
from untidy_envs import Three

from distrl import InputError
from distrl.agent.policy import Policy


def untrained(*arguments):
    model, _ = model_and_collector("algorithm=alphazero", "envs_per_actor=1", *arguments, mode="eager")
    return Policy(model.policy_snapshot(), stochastic=False, seed=0)


@functools.cache
def coins_run():
    keys = "algorithm=alphazero", "envs_per_actor=1", "env=searched_envs:coins", "env_args.kind=saved"
    return model_and_collector(*keys, mode="eager")[0].policy_snapshot()


def episode(env, choose, seed=3):
    random.seed(seed), np.random.seed(seed)
    searched_envs.MODULE_RNG.bit_generator.state = np.random.default_rng(seed).bit_generator.state
    (observation, info), steps, ended = env.reset(seed=seed), [], [False]
    while not any(ended):
        action = choose(observation, info)
        observation, reward, *ended, info = env.step(action)
        steps.append((action, np.ravel(observation).tolist(), reward))
    return steps


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        *(("copied", source) for source in ("np_random", "python", "numpy", "module", "nested", "space")),
        ("copied", "queue"),
        *(("saved", source) for source in ("np_random", "numpy", "nested")),
        ("whole", "np_random"),
    ],
)
def test_search_neither_disturbs_nor_predicts_the_real_episode(kind, source):
    policy, env = Policy(coins_run(), stochastic=False, seed=0), searched_envs.coins(kind, source)
    searched = episode(env, lambda *seen: policy.search(env, *seen, simulations=4))
    actions = iter([action for action, *_ in searched])
    assert episode(searched_envs.coins(kind, source), lambda *_: next(actions)) == searched
    assert len(searched) == 40
    assert sum(reward for *_, reward in searched) < 32  # of 40, which peeking gets


@pytest.mark.parametrize("search", ["puct", "gumbel"])
@pytest.mark.parametrize(
    ("kind", "gamma", "limit", "scale", "walks"),
    [
        ("Corridor", 1, 2, 1e-9, True),
        ("SavedCorridor", 0.9, 9, 1e9, True),
        ("Corridor", 0.3, 9, 1, False),
        ("SavedCorridor", 0.9, 1, 1, False),
    ],
)
def test_search_weighs_rewards_by_the_discount_and_the_time_limit(search, kind, gamma, limit, scale, walks):
    keys = (
        f"env=searched_envs:{kind}",
        f"env_args.scale={scale}",
        f"gamma={gamma}",
        f"alphazero.search={search}",
    )
    policy, env = untrained(*keys), gym.wrappers.TimeLimit(getattr(searched_envs, kind)(scale=scale), limit)
    env.reset()
    assert policy.search(env, simulations=300) == (6 if walks else 5)


@pytest.mark.parametrize("kind", ["SavedCorridor", "LockedCorridor"])
def test_search_sees_the_callers_environment_and_not_the_runs(kind):
    policy, env = untrained(f"env=searched_envs:{kind}"), getattr(searched_envs, kind)(scale=-1.0)
    env.reset()
    assert policy.search(env, simulations=300) == 5
    assert env.place == 0


@pytest.mark.parametrize(("limit", "action"), [(1, 5), (2, 6)])
def test_a_time_limit_within_the_saved_layer_is_restored_too(limit, action):
    env = searched_envs.Limited(limit)
    env.reset()
    assert untrained("env=searched_envs:Limited").search(env, simulations=300) == action


def test_the_observation_of_a_termination_may_be_anything():
    policy, env = untrained("env=untidy_envs:Three", "env_args.last=nan"), Three(last="nan")
    assert len(episode(env, lambda *seen: policy.search(env, *seen))) == 3


def test_search_combines_the_legal_choices_of_several_branches():
    policy, env = untrained("env=searched_envs:Safe"), searched_envs.Safe()
    assert policy.search(env, *env.reset()).tolist() == [1, 2]
    with pytest.raises(InputError, match=r"policy.search\(env, observation, info\)"):
        policy.search(env)


def test_search_finds_the_way_in_one_of_gymnasiums_own_environments():
    arguments = {"desc": ["SFH", "HFG"], "is_slippery": False}
    policy, env = (
        untrained("env=FrozenLake-v1", f"env_args={arguments}", "gamma=0.9"),
        gym.make("FrozenLake-v1", **arguments),
    )
    assert [step[0] for step in episode(env, lambda *_: policy.search(env, simulations=200))] == [2, 1, 2]


def test_search_takes_the_extra_turn_that_wins_a_game():
    policy = untrained("env=openspiel:dots_and_boxes", "env_args={num_rows: 1, num_cols: 2}")
    env = gym.make("distrl/OpenSpiel-v0", game="dots_and_boxes", num_rows=1, num_cols=2)
    env.reset()
    for line in (0, 1, 2, 3, 4):
        env.step(line)
    # Closing the left box leaves the right one open, for whoever moves next: the same player.
    assert policy.search(env) == 5
    env.step(5)
    assert env.step(policy.search(env))[1:3] == (-1, True)
    with pytest.raises(InputError, match="over"):
        policy.search(env)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ("Locked", "by a deep copy: that raised TypeError .*lock.*get_state"),
        ("Rebuilt", "by a deep copy: a copy .* had another observation"),
        ("Outside", "by a deep copy: a copy made after 0 steps had another observation"),
        ("Closed", "a copy shares its random generator"),
        ("Unseeded", "copies that search needs cannot be checked .* self.np_random"),
        ("Ageing", "by get_state and set_state"),
        ("Forgetful", "by get_state and set_state: a copy .* had another observation"),
    ],
)
def test_an_environment_that_cannot_be_restored_is_refused_at_the_start_with_the_reason(env, reason):
    with pytest.raises(InputError, match=reason):
        resolve(f"env=searched_envs:{env}", "algorithm=alphazero")


def test_wrong_calls_are_explained():
    policy, env = untrained("env=searched_envs:Corridor"), searched_envs.Corridor()
    observation, _ = env.reset()
    for arguments, keys, message in [
        ([observation], {}, "takes the environment itself"),
        ([gym.make("CartPole-v1")], {}, "was trained on"),
        ([env], {"simulations": -1}, "simulations is -1"),
        ([env, observation, 200], {}, "info should be a dict"),
        ([env, [1, 2, 3]], {}, "cannot search"),
        ([env], {"reward": "much"}, "a reward"),
        ([gym.wrappers.OrderEnforcing(env)], {}, "env.reset"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.search(*arguments, **keys)
    model, _ = model_and_collector("env=searched_envs:Corridor", mode="eager")
    with pytest.raises(InputError, match="ppo cannot search"):
        Policy(model.policy_snapshot(), False, 0).search(env)


def with_step_rewards(*arguments):
    """As after training in which episodes had rewards before their ends."""
    model, _ = model_and_collector("algorithm=alphazero", "envs_per_actor=1", *arguments, mode="eager")
    checkpoint = model.policy_snapshot()
    weights = checkpoint.policy | {"so_far_scaling": np.ones((2, 2), np.float32)}
    return Policy(replace(checkpoint, policy=weights), stochastic=False, seed=0)


def test_search_asks_for_a_reward_that_it_cannot_predict():
    policy, env = with_step_rewards("env=searched_envs:coins"), searched_envs.coins()
    observation, reward, *_ = env.step(policy.search(env, *env.reset(seed=0), simulations=8))
    with pytest.raises(InputError, match="reward=reward"):
        policy.search(env, observation, simulations=8)
    policy.search(env, observation, reward=reward, simulations=8)


def test_search_counts_each_predicted_reward_once_and_notices_another_action():
    policy, env = with_step_rewards("env=CartPole-v1"), gym.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(3):
        policy.search(env, observation, simulations=4)
        observation, *_ = env.step(policy.search(env, observation, simulations=4))
    action = policy.search(env, observation, simulations=4)
    assert policy._search_policy._return == 3
    with pytest.raises(InputError, match="reward=reward"):
        policy.search(env, env.step(1 - action)[0], simulations=4)


def test_a_search_in_the_middle_of_an_episode_is_told_the_return_so_far():
    policy, env = with_step_rewards("env=CartPole-v1"), gym.make("CartPole-v1")
    env.reset(seed=0)
    earned = sum(env.step(action)[1] for action in (0, 1, 0))
    with pytest.raises(InputError, match="reward=reward"):
        policy.search(env, simulations=4)
    policy.search(env, reward=earned, simulations=4)
    assert policy._search_policy._return == 3
