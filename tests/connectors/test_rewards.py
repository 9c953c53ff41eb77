import numpy as np
import pytest
from builders import model_and_collector, random_fragment

from distrl.connectors import Column, Pipeline

CARTPOLE = {"obs": Column((4,))}


@pytest.mark.parametrize(("arguments", "expected"), [({}, [1, -1, 1, 0]), ({"limit": 2}, [2, -2, 0.5, 0])])
def test_rewards_are_clipped_by_sign_or_to_a_limit(arguments, expected):
    batch = random_fragment(np.random.default_rng(0), 1, 4)
    batch["reward"][:] = 5.8, -3, 0.5, 0
    assert Pipeline([{"clip_reward": arguments}], CARTPOLE).rewards(batch)["reward"].tolist() == [expected]
    assert batch["reward"][0, 0] == np.float32(5.8)


def test_the_clipped_reward_is_trained_on_and_the_raw_return_is_reported():
    keys = ("env=toy_envs:Counter", "envs_per_actor=2", "rewards.step=0", "connectors=clip_reward")
    model, rollout = model_and_collector(*keys)
    figures = model.update(batch := rollout.collect())
    assert (figures["signal_reward/env"], figures["signal_reward/step"]) == (1, batch["reward"].mean())
    lengths = batch["episode_length"]
    np.testing.assert_array_equal(batch["episode_return"], lengths * (lengths + 1) / 2)


def test_distillation_pays_more_for_an_observation_that_it_has_not_met():
    pipeline, rng = Pipeline(["rnd"], CARTPOLE), np.random.default_rng(0)
    for _ in range(40):
        batch = random_fragment(rng, 64, 8)
        for name in ("obs", "final_obs"):
            batch[name][:] = np.eye(4)[rng.integers(3, size=batch[name].shape[:-1])]
        pipeline.rewards(batch)
    time, env = np.argwhere(~batch.done)[5]
    batch["obs"][time + 1, env] = 0, 0, 0, 1
    ranked = np.sort((rewards := pipeline.rewards(batch)["reward/rnd"]).ravel())
    assert rewards[time, env] == ranked[-1] > 100 * ranked[-2]
    assert pipeline.acting_state() == {}
