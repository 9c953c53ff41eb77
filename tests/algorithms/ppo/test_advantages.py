import numpy as np
import pytest
from builders import random_fragment

from distrl.algorithms.ppo.advantages import EqualRewards, advantages
from distrl.core.fragment import Fragment


def one_step(terminated, truncated):
    arrays = {"reward": [[1.0]], "terminated": [[terminated]], "truncated": [[truncated]]}
    batch = Fragment(0, {name: np.array(value) for name, value in arrays.items()})
    return advantages(batch, np.array([[2.0], [1000.0]]), np.array([10.0]), 0.5, 0.9).item()


def test_time_limit_bootstraps_from_last_observation():
    assert one_step(False, True) == 1 + 0.5 * 10 - 2


def test_termination_does_not_bootstrap_even_at_the_time_limit():
    assert one_step(True, False) == one_step(True, True) == 1 - 2


@pytest.mark.parametrize("seed", range(10))
def test_advantages_equal_the_papers_sum_of_discounted_residuals(seed):
    rng = np.random.default_rng(seed)
    batch, gamma, gae_lambda = random_fragment(rng, 12, 3), rng.random(), rng.random()
    values, final_values = rng.normal(size=(13, 3)), rng.normal(size=len(batch["final_obs"]))
    finals = dict(zip(zip(*np.nonzero(batch.done), strict=True), final_values, strict=True))
    expected = np.zeros((12, 3))
    for start, env in np.ndindex(12, 3):
        for t in range(start, 12):
            following = 0 if batch["terminated"][t, env] else finals.get((t, env), values[t + 1, env])
            residual = batch["reward"][t, env] + gamma * following - values[t, env]
            expected[start, env] += (gamma * gae_lambda) ** (t - start) * residual
            if batch.done[t, env]:
                break
    np.testing.assert_allclose(
        advantages(batch, values, final_values, gamma, gae_lambda), expected, atol=1e-12
    )


@pytest.mark.parametrize(
    ("reward", "ends", "frozen"),
    [
        (1, "none", [0, 0, 0, 1]),
        (1, "some", [0, 0, 0, 0]),
        (0, "some", [0, 0, 0, 1]),
        (1, "all", [0, 1, 1, 1]),
    ],
)
def test_equal_rewards_still_teach_when_episodes_differ_in_length(reward, ends, frozen):
    varied, batch = (random_fragment(np.random.default_rng(0), 16, 4) for _ in range(2))
    batch["reward"][:] = reward
    if ends != "some":
        batch["terminated"][:] = ends == "all"
        batch.arrays["episode_length"] = np.ones(np.count_nonzero(batch.done), int)
    equal = EqualRewards({"reward": 1})
    assert [equal.add(one) for one in (*[varied] * 8, batch, batch, batch)][7:] == frozen


@pytest.mark.parametrize(("reward", "is_frozen"), [(0, False), (1, True)])
def test_after_a_rare_reward_only_a_policy_that_always_earns_it_is_frozen(reward, is_frozen):
    rare, batch = (random_fragment(np.random.default_rng(0), 16, 4) for _ in range(2))
    rare["reward"][:], batch["reward"][:], batch["terminated"][:] = np.eye(16, 4), reward, False
    equal = EqualRewards({"reward": 1})
    assert [equal.add(one) for one in (rare, batch, rare, *[batch] * 20)][-1] == is_frozen


@pytest.mark.parametrize(
    ("earlier", "reward", "weight", "is_frozen"),
    [(-1, -1, 1, False), (1, 1, -1, False), (-100, -1, 1, False), (-1, -1, -1, True), (0, -1, 1, True)],
)
def test_a_cost_for_each_step_freezes_only_a_policy_that_once_earned_more(earlier, reward, weight, is_frozen):
    first, batch = (random_fragment(np.random.default_rng(0), 16, 4) for _ in range(2))
    first["reward"][:], batch["reward"][:], batch["terminated"][:] = reward, reward, False
    first["reward"][::2] = earlier
    old, resumed = EqualRewards({"reward": weight}), EqualRewards({"reward": weight})
    for _ in range(8):
        old.add(first)
    resumed.load(old.state())
    assert [[one.add(batch) for _ in range(5)][-1] for one in (old, resumed)] == [is_frozen] * 2
