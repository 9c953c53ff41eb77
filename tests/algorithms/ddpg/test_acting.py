"""A new policy's action is close to zero, so what an actor sends is nearly the noise alone."""

import numpy as np
import pytest
from builders import model_and_collector

from distrl.actor.rollout import Rollout
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

QUIET = ("algorithm=ddpg", "network.hidden=[4]", "ddpg={warmup_steps: 0, learning_rate: 0, batch_size: 2}")
STEADY = ("env=lessons:Steady", *QUIET, "envs_per_actor=200")


def actions(rollout, fragments=1):
    return np.concatenate([rollout.collect()["action"][..., 0] for _ in range(fragments)])


def test_noise_runs_on_over_fragments_and_starts_again_with_each_episode():
    noise = "ddpg.noise={sigma: 0, theta: 0.5, mean: 0.2, start: 0.8}"
    _, rollout = model_and_collector(*STEADY, noise, "ddpg.rollout_length=2")
    expected = np.tile(0.2 + 0.6 * np.exp(-0.5 * np.arange(1, 4)), 4)
    np.testing.assert_allclose(actions(rollout, 6)[:, 0], expected, atol=0.02)


def test_each_environment_has_a_process_of_its_own():
    _, rollout = model_and_collector(*STEADY, "ddpg.noise={theta: 0.1, sigma: 0.2}")
    found = actions(rollout, 3).reshape(16, 3, 200)  # [episode, step, env]
    variances = 0.2**2 * (1 - np.exp(-0.2 * np.arange(1, 4))) / 0.2
    np.testing.assert_allclose(found.var(2).mean(0), variances, rtol=0.1)
    assert np.corrcoef(found[:, 0].ravel(), found[:, 1].ravel())[0, 1] > 0.6
    assert abs(np.corrcoef(found[:-1, 2].ravel(), found[1:, 0].ravel())[0, 1]) < 0.06


def test_an_actor_that_joins_late_has_the_runs_sigma_times_its_ladder_factor():
    noise = "ddpg.noise={kind: gaussian, sigma: {start: 0.3, end: 0.1}, ladder: 0.25}"
    model, rollout = model_and_collector(*STEADY, noise, "steps=6400", "ddpg.updates_per_step=0.001")
    assert actions(rollout).std() == pytest.approx(0.3, rel=0.05)
    model.update(rollout.collect())
    assert model.update(rollout.collect())["noise_scale"] == pytest.approx(0.2)
    for place, sigma in ((0.0, 0.2), (0.5, 0.1), (1.0, 0.05)):
        late = Rollout(model._config, model.spaces, 1, Stopwatch(*ACTOR_PHASES), place)
        late.load(model.parameters)
        assert actions(late).std() == pytest.approx(sigma, rel=0.05)


def test_actions_are_uniform_until_the_warm_up_is_over():
    model, rollout = model_and_collector(*STEADY, "ddpg.warmup_steps=5000", "ddpg.updates_per_step=0.001")
    for _ in range(2):
        fragment = rollout.collect()
        shares = np.histogram(fragment["action"], 4, (-1, 1))[0] / 3200
        np.testing.assert_allclose(shares, 0.25, atol=0.03)
        model.update(fragment)
        rollout.load(model.parameters)
    assert actions(rollout).std() < 0.2
