import itertools
import math
from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from distrl.envs.channels.channel import use_channel
from distrl.envs.channels.model import ChannelModel
from distrl.envs.channels.tables import read_channel

ID = "distrl.envs.channels:Channel-v0"


def random_tables(rng):
    shape = states, inputs, outputs = rng.integers(1, 5, 3)
    law = rng.random(shape) * (rng.random(shape) < 0.6) + (np.arange(outputs) == 0) * 0.1
    allowed = (rng.random((states, inputs)) < 0.7) | (np.arange(inputs) == 0)
    return {
        "law": law / law.sum(2, keepdims=True),
        "next_state": rng.integers(states, size=shape),
        "allowed": allowed,
    }


def by_definition(tables, belief, logits):
    """I(X,S;Y), and for each output its probability and the next belief."""
    law, (states, inputs, outputs) = tables["law"], tables["law"].shape
    u = np.exp(logits.reshape(states, inputs)) * tables["allowed"]
    joint = belief[:, None, None] * (u / u.sum(1, keepdims=True))[..., None] * law
    chances, bits, following = joint.sum((0, 1)), 0.0, np.zeros((outputs, states))
    for s, x, y in itertools.product(range(states), range(inputs), range(outputs)):
        if joint[s, x, y]:
            bits += joint[s, x, y] * math.log2(law[s, x, y] / chances[y])
            following[y, tables["next_state"][s, x, y]] += joint[s, x, y] / chances[y]
    return bits, chances, following


@pytest.mark.parametrize("seed", range(20))
def test_the_environment_and_its_model_follow_the_definition(seed):
    rng = np.random.default_rng(seed)
    tables = random_tables(rng)
    belief, logits = rng.dirichlet(np.ones(len(tables["law"]))), rng.normal(size=tables["allowed"].size)
    bits, chances, following = by_definition(tables, belief, logits)

    modelled = ChannelModel(tables)(
        *(torch.tensor(one[None], dtype=torch.float32) for one in (belief, logits))
    )
    for found, expected in zip(modelled, (bits, chances, following), strict=True):
        np.testing.assert_allclose(found[0], expected, atol=1e-5)

    rewards, reached = use_channel(
        read_channel(tables), np.tile(belief, (20_000, 1)), np.tile(logits, (20_000, 1)), rng
    )
    np.testing.assert_allclose(rewards, bits, atol=1e-12)
    nearest = abs(reached[:, None] - following).sum(2)
    assert nearest.min(1).max() < 1e-9
    for output, count in Counter(nearest.round(9).argmin(1).tolist()).items():
        alike = abs(following - following[output]).sum(1) < 1e-9
        assert count / 20_000 == pytest.approx(chances[alike].sum(), abs=0.015)


def test_the_known_optimal_policy_earns_the_trapdoor_capacity():
    """Its four beliefs and their actions are from Permuter, Cuff, Van Roy and Weissman (2008)."""
    root = math.sqrt(5)
    envs = gymnasium.make_vec(ID, 2000, max_episode_steps=300)
    belief, total = envs.reset(seed=0)[0], 0.0
    for step in range(300):
        z = belief[:, 0].astype(float).clip(root - 2, 3 - root)
        repeat_0 = np.where(z <= (root - 1) / 2, np.minimum(z, (3 - root) / 2), (root - 1) / 2 * z) / z
        repeat_1 = np.where(
            z >= (3 - root) / 2, np.minimum(1 - z, (3 - root) / 2), (root - 1) / 2 * (1 - z)
        ) / (1 - z)
        inputs = np.stack([repeat_0, 1 - repeat_0, 1 - repeat_1, repeat_1], 1)
        belief, bits, *_ = envs.step(np.log(inputs + 1e-12))
        total += bits.mean() * (step >= 50) / 250
    assert total == pytest.approx(math.log2((1 + root) / 2), abs=1e-3)


def test_it_is_a_proper_gymnasium_environment_whose_vector_form_agrees():
    env, envs = gymnasium.make(ID, max_episode_steps=5), gymnasium.make_vec(ID, 1, max_episode_steps=5)
    with pytest.warns(UserWarning, match="symmetric and normalized"):
        check_env(env.unwrapped, skip_render_check=True)
    np.testing.assert_array_equal(env.reset(seed=1)[0], envs.reset(seed=1)[0][0])
    for action in np.random.default_rng(0).normal(size=(5, 4)):
        single, batch = env.step(action)[:4], envs.step(action[None])[:4]
        np.testing.assert_equal(list(single), [one[0] for one in batch])
    assert single[3]
    np.testing.assert_array_equal(envs.step(action[None])[0], [[1, 0]])


def test_random_starts_leave_out_the_states_that_cannot_be_reached():
    tables = {"law": [[[1]]] * 3, "next_state": [[[2]], [[0]], [[0]]]}
    beliefs = gymnasium.make_vec(ID, 100, channel=tables, random_start=True).reset(seed=0)[0]
    assert not beliefs[:, 1].any()
    assert beliefs[:, 0].std() > 0.2
