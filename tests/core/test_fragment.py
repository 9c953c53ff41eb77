import numpy as np
import pytest
from builders import random_fragment, resolve

from distrl.agent.spec import AgentSpec
from distrl.core.errors import ProtocolError
from distrl.core.fragment import Fragment, merge


def dense_final_obs(fragment):
    dense = np.zeros_like(fragment["obs"][1:])
    dense[fragment.done] = fragment["final_obs"]
    return dense


@pytest.mark.parametrize("seed", range(10))
def test_merging_keeps_each_last_observation_with_its_episode(seed):
    rng = np.random.default_rng(seed)
    parts = [random_fragment(rng, 9, rng.integers(1, 5), version) for version in (4, 3, 5)]
    whole = merge(parts)
    assert whole.version == 3
    np.testing.assert_array_equal(dense_final_obs(whole), np.hstack([dense_final_obs(p) for p in parts]))


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("obs", lambda array: array[1:]),
        ("obs", lambda array: array * np.nan),
        ("reward", lambda array: array.astype(np.float64)),
        ("terminated", lambda array: array[:, :1].astype(np.float32)),
        ("final_obs", lambda array: array[1:]),
    ],
)
def test_a_corrupt_array_is_refused_by_name(name, corrupt):
    config, spaces = resolve("env=CartPole-v1", "envs_per_actor=3", "ppo.rollout_length=9")
    spec, fragment = AgentSpec(config, spaces).fragment_spec, random_fragment(np.random.default_rng(0), 9, 3)
    spec.check(fragment)
    with pytest.raises(ProtocolError, match=f"'{name}'"):
        spec.check(Fragment(0, fragment.arrays | {name: corrupt(fragment[name])}))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_the_largest_floats_pass_and_one_that_is_not_finite_does_not(seed, value):
    config, spaces = resolve("env=CartPole-v1", "envs_per_actor=3", "ppo.rollout_length=9")
    spec, rng = AgentSpec(config, spaces).fragment_spec, np.random.default_rng(seed)
    fragment = random_fragment(rng, 9, 3)
    obs = fragment["obs"].reshape(-1)
    obs[rng.integers(obs.size, size=seed)] = np.finfo(np.float32).max
    spec.check(fragment)
    obs[rng.integers(obs.size)] = value
    with pytest.raises(ProtocolError, match="'obs' holds NaN or infinity"):
        spec.check(fragment)
