import numpy as np
import pytest
from builders import model_and_collector

from distrl.checkpoint.file import Checkpoint
from distrl.core.interfaces import Hardware
from distrl.learner.state import TrainState

SMALL = ("envs_per_actor=4", "ppo.rollout_length=32", "ppo.minibatch_size=32", "steps=2000")


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_learner_sees_the_policy_that_an_up_to_date_actor_saw(env):
    model, rollout = model_and_collector(f"env={env}", *SMALL, "ppo.learning_rate=0.01")
    for _ in range(3):
        model.update(rollout.collect())
        rollout.load(model.parameters)
    assert model.update(rollout.collect())["behavior_kl"] < 1e-9
    assert model.update(rollout.collect())["behavior_kl"] > 1e-4  # now one version behind


def test_statistics_cover_exactly_the_steps_trained_on():
    model, rollout = model_and_collector("env=CartPole-v1", *SMALL)
    batches = [rollout.collect() for _ in range(3)]
    for batch in batches:
        model.update(batch)
    seen = np.concatenate([batch["obs"][:-1][batch["valid"]] for batch in batches]).astype(np.float64)
    assert model.parameters.statistics["normalize/count"] == model.progress.env_steps == len(seen)
    np.testing.assert_allclose(model.parameters.statistics["normalize/variance"], seen.var(0))


def test_a_restored_model_makes_the_very_same_next_update(tmp_path):
    model, rollout = model_and_collector("env=Pendulum-v1", *SMALL)
    for _ in range(3):
        model.update(rollout.collect())
    model.snapshot().write(tmp_path / "saved")
    stored = Checkpoint.read(tmp_path / "saved")
    restored = TrainState(stored.config, stored.spaces, Hardware("cpu", "eager"), stored)
    batch = rollout.collect()
    assert restored.update(batch) == model.update(batch)
    np.testing.assert_equal(restored.snapshot().learning, model.snapshot().learning)
    np.testing.assert_equal(restored.snapshot().statistics, model.snapshot().statistics)
