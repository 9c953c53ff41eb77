import numpy as np
import pytest
from gymnasium import spaces
from random_envs import random_space

from distrl.connectors.defaults import action_pipeline
from distrl.envs.results import unbatched
from distrl.envs.spaces import describe


def to_env(space, actions, unsquash=True):
    pipeline = action_pipeline([], describe(spaces.Discrete(2), space).action, 1, seed=0, unsquash=unsquash)
    return list(unbatched(pipeline.action(actions)))


def test_only_dimensions_with_two_real_bounds_are_unsquashed():
    huge = np.finfo(np.float32).max
    space = spaces.Box(np.float32([0, 0, -np.inf, -huge]), np.float32([10, np.inf, np.inf, huge]))
    actions = np.float32([[0.5, -2, 7, 0.5], [-3, 2, -7, -2]])
    np.testing.assert_array_equal(to_env(space, actions), [[7.5, 0, 7, 0.5], [0, 2, -7, -2]])
    np.testing.assert_array_equal(to_env(space, actions, False), [[0.5, 0, 7, 0.5], [0, 2, -7, -2]])


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(-1, 1, [0.5, -1]), (0, 2, [1.5, 0]), (-2, 2, [1, -2])]
)
def test_bounds_are_unsquashed_unless_they_are_the_policys_own(low, high, expected):
    np.testing.assert_array_equal(to_env(spaces.Box(low, high, (2,)), np.float32([[0.5, -3]])), [expected])


@pytest.mark.parametrize("seed", range(20))
def test_every_action_lands_inside_the_space(seed):
    rng = np.random.default_rng(seed)
    dtype = [np.float32, np.float64][seed % 2]
    low = rng.normal(0, 10, (2, 3)).astype(dtype)
    space = spaces.Box(low, low + rng.random((2, 3)).astype(dtype), dtype=dtype)
    assert all(map(space.contains, to_env(space, rng.normal(0, 3, (20, 6)).astype(np.float32), seed % 4 < 2)))


@pytest.mark.parametrize("seed", range(30))
def test_a_nested_action_is_rebuilt_from_its_choices_and_values(seed):
    space = random_space(np.random.default_rng(seed))
    space.seed(seed)
    samples = [space.sample() for _ in range(3)]

    def parts(space, value, continuous):
        if isinstance(space, spaces.Dict | spaces.Tuple):
            keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
            return [x for key in keys for x in parts(space[key], value[key], continuous)]
        wanted = isinstance(space, spaces.Box) == continuous
        return np.ravel(value - getattr(space, "start", 0)).tolist() if wanted else []

    flat = np.float32([parts(space, one, False) + parts(space, one, True) for one in samples])
    for found, sample in zip(to_env(space, flat), samples, strict=True):
        assert space.contains(found)
        np.testing.assert_equal(found, sample)
