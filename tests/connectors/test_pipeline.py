import json

import numpy as np
import pytest
from builders import model_and_collector, random_fragment
from random_envs import RunningSum

from distrl import InputError, RunError
from distrl.agent.policy import Policy
from distrl.connectors import Column, Connector, Pipeline

CARTPOLE = {"obs": Column((4,))}


@pytest.mark.parametrize("seed", range(5))
def test_a_pipeline_restored_from_its_config_and_state_gives_equal_output(seed):
    rng = np.random.default_rng(seed)
    listed = [{"clip_reward": {"limit": rng.random()}}, {"normalize": {"clip": 1 + seed}}, "normalize", "rnd"]
    first = Pipeline(listed, CARTPOLE, 3, seed=seed)
    first.learn(batch := random_fragment(rng, 20, 3))
    first.rewards(batch)
    first.insert(0, RunningSum(rng.random()))
    second = Pipeline(json.loads(json.dumps(first.to_config())), CARTPOLE, 3)
    second.load(first.state())
    assert second.names == ["random_envs:RunningSum", "clip_reward", "normalize", "normalize", "rnd"]
    for obs in batch["obs"]:
        np.testing.assert_equal(second.observation({"obs": obs}), shown := first.observation({"obs": obs}))
    assert not np.allclose(shown["obs"], obs)
    first.remove(0), second.remove("random_envs:RunningSum")
    for _ in range(2):  # the second depends on the optimiser's state
        np.testing.assert_equal(second.rewards(batch), first.rewards(batch))


class Negate(Connector):
    def observation(self, obs, carry):
        obs["obs"] *= -1
        return obs


class Halve(Connector):
    def action(self, actions, carry):
        return actions / 2


def test_a_loaded_policys_connectors_can_be_edited():
    model, rollout = model_and_collector("env=Pendulum-v1", "envs_per_actor=2", "views.obs=-1:0")
    model.update(rollout.collect())
    plain, edited = (Policy(model.policy_snapshot(), False, None) for _ in range(2))
    assert (edited.connectors.names, edited.action_connectors.names) == (
        ["preprocess", "normalize"],
        ["unsquash", "rebuild"],
    )
    edited.connectors.insert("normalize", Negate())
    edited.action_connectors.insert(0, Halve())
    for obs in np.random.default_rng(0).normal(size=(3, 3)):
        np.testing.assert_allclose(edited.act(obs), plain.act(-obs) / 2, rtol=1e-5)
    with pytest.raises(InputError, match="must come before 'normalize'"):
        edited.connectors.insert(3, RunningSum())
    edited.reset(), plain.reset()
    np.testing.assert_allclose(edited.act(obs), plain.act(-obs) / 2, rtol=1e-5)
    edited.connectors.insert("normalize", RunningSum())
    with pytest.raises(InputError, match=r"obs/sum float32\[3\], but the network takes obs float32\[2, 3\]"):
        edited.act(obs)


class Faulty(Connector):
    def __init__(self, result):
        self.result = result

    def observation(self, obs, carry):
        return self.result(obs["obs"])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: x, r"returned ndarray, not a dict of \['obs'\]"),
        (lambda x: {"obs": x[:, :2]}, r"'obs' has the shape \(1, 2\), but should have \(1, 4\)"),
        (lambda x: {"obs": x * np.nan}, "'obs' holds NaN"),
        (lambda x: 1 // 0, r"(?s)test_pipeline.py.*ZeroDivisionError"),
    ],
)
def test_a_users_connector_that_goes_wrong_is_named(result, message):
    with pytest.raises(RunError, match=f"(?s)Faulty' failed.*{message.removeprefix('(?s)')}") as failure:
        Pipeline([Faulty(result)], CARTPOLE).observation({"obs": np.ones((1, 4), np.float32)})
    assert "stage.py" not in str(failure.value)


class Forgetful(Negate):
    def learn(self, obs):
        self.last = obs


def test_a_connector_whose_learning_would_be_lost_is_refused():
    with pytest.raises(InputError, match=r"needs both state\(\) and load\(\)"):
        Pipeline([Forgetful()], CARTPOLE)


class RewardFirstValue(Connector):
    def reward(self, steps):
        return {"reward": steps["obs"][:, 0] + steps["next_obs"][:, 0]}


@pytest.mark.parametrize("position", range(3))
def test_a_connector_that_makes_rewards_sees_the_observation_as_it_is_at_its_position(position):
    batch, pipeline = (
        random_fragment(np.random.default_rng(0), 5, 3),
        Pipeline([Negate(), Negate()], CARTPOLE),
    )
    expected = (-1) ** position * (batch["obs"][:-1] + batch.following("obs"))[..., 0]
    pipeline.insert(0, RewardFirstValue())
    pipeline.insert(position + 1, RewardFirstValue())
    np.testing.assert_allclose(pipeline.rewards(batch)["reward"], expected)


class Crop(Connector):
    def setup(self, columns):
        return {"obs": Column((36, 36, 3))}


@pytest.mark.parametrize("listed", [[Crop(), "channel_order"], ["channel_order", Crop()]])
def test_an_image_from_a_users_connector_stays_an_image(listed):
    pipeline = Pipeline([*listed, "preprocess"], {"obs": Column((40, 40, 3), "uint8", peak=255)})
    assert pipeline.columns["obs"].kind == "image"
