"""Learning does not depend on units, on one outlier, or on noise when rewards are all equal."""

import numpy as np
import pytest
from builders import model_and_collector

from distrl.evaluation.episodes import evaluate

PPO = ("ppo={rollout_length: 32, batch_size: 512, epochs: 5, learning_rate: {start: 4e-3, end: 1e-4}}",)
REPLAY = ("network.hidden=[16]", "ddpg={batch_size: 32, warmup_steps: 600, updates_per_step: 0.1}")
HUGE, TINY = 2.0**30, 2.0**-30  # about 1e9 and 1e-9, and exact in floating point


def trained(steps, *keys):
    model, rollout = model_and_collector("env=docking:Docking", "env_workers=0", f"steps={steps}", *keys)
    while model.progress.env_steps < steps:
        metrics = model.update(rollout.collect())
        rollout.load(model.parameters)
    return model, metrics


def score(model):
    return evaluate(model.policy_snapshot(), 20, 0, False, None).mean_return


@pytest.mark.parametrize(
    ("keys", "steps", "metric"),
    [
        (("algorithm=td3", *REPLAY, "ddpg.prioritized=true"), 1000, "mean_q"),
        (("algorithm=sac", *REPLAY, "views.reward=-1"), 1000, "temperature"),
    ],
)
def test_rewards_and_observations_in_other_units_give_the_same_policy(keys, steps, metric):
    plain, metrics = trained(steps, *keys)
    for rewards, observations in ((TINY, HUGE), (HUGE, TINY)):
        other, others = trained(
            steps, *keys, f"env_args={{rewards: {rewards}, observations: {observations}}}"
        )
        for name, value in plain.parameters.weights.named().items():
            np.testing.assert_allclose(other.parameters.weights.named()[name], value, atol=1e-4, err_msg=name)
        assert others[metric] / rewards == pytest.approx(metrics[metric], rel=1e-3)


@pytest.mark.parametrize(
    "arguments",
    [
        "rewards: 1e-9, observations: 1e9",
        "rewards: 1e9, observations: 1e-9",
        "wild: observation, wild_at: 110",
        "wild: reward, wild_at: 100, wild_value: 1e9",
    ],
)
def test_ppo_learns_in_any_units_and_despite_one_outlier(arguments):
    model, _ = trained(20_000, *PPO, "views.reward=-1", f"env_args={{{arguments}}}")
    unit = model.policy_snapshot().config.env_args.get("rewards", 1)
    assert score(model) / unit > -4.5
    assert model.snapshot().learning["returns/variance"] < (300 * unit) ** 2


def test_a_replay_limits_one_outlier_reward():
    model, metrics = trained(1500, "algorithm=ddpg", *REPLAY, "env_args={wild: reward, wild_at: 50}")
    sampler = model._learning._sampler
    rewards = sampler.transitions(sampler.draw(range(100), 256).flatten()).reward
    assert 0 < rewards.max() <= 3 * 3 * 2
    assert metrics["critic_loss"] < 100


@pytest.mark.parametrize("options", ["ddpg.critics=2", "ddpg.critic_weight_norm=true"])
def test_critics_keep_their_values_when_far_larger_rewards_appear(options):
    keys = ("algorithm=sac", *REPLAY, options, "ddpg.learning_rate=0", "normalize_observations=false")
    model, rollout = model_and_collector("env=docking:Docking", "env_args.flat=1", "envs_per_actor=32", *keys)
    batch, metrics = rollout.collect(), []
    for factor in (1, 1, 1, 1000, 1000, 1000):
        metrics.append(model.update(batch.with_rewards({"reward": batch["reward"] * factor})))
    assert model._learning._sampler.scales["reward"].unit == pytest.approx(1000 / 3)
    assert metrics[-1]["temperature"] == pytest.approx(metrics[2]["temperature"], rel=1e-4)
    assert metrics[-1]["mean_q"] == pytest.approx(metrics[2]["mean_q"], rel=0.2)


@pytest.mark.parametrize("keys", [("env_args.flat=1",), ("env_args.flat=0", "network.shared=true")])
def test_ppo_freezes_its_policy_when_all_rewards_are_equal(keys):
    before, _ = trained(512, *PPO, "ppo.entropy_weight=0.01", *keys, "ppo.learning_rate=0")
    after, _ = trained(3000, *PPO, "ppo.entropy_weight=0.01", *keys)
    np.testing.assert_allclose(after.parameters.weights.flat, before.parameters.weights.flat, atol=1e-6)
