import numpy as np
import pytest
from builders import model_and_collector

from distrl.evaluation.episodes import evaluate

SMALL = ("network.hidden=[32, 32]", "ddpg={batch_size: 64, warmup_steps: 200, tau: 0.1, replay_size: 5000}")


def learn(*keys, steps):
    model, rollout = model_and_collector(*SMALL, f"steps={steps}", *keys)
    while model.progress.env_steps < steps:
        metrics = model.update(rollout.collect())
        rollout.load(model.parameters)
    return model, metrics


def score(*keys, steps):
    return evaluate(learn(*keys, steps=steps)[0].policy_snapshot(), 100, 0, False, None).mean_return


@pytest.mark.parametrize("keys", [("ddpg.n_step=1",), ("ddpg.n_step=2", "ddpg.prioritized=true")])
@pytest.mark.parametrize(("terminates", "value"), [(False, 2), (True, (1.75 + 1.5 + 1) / 3)])
def test_values_look_past_a_time_limit_but_not_past_an_end(keys, terminates, value):
    task = ("env=lessons:Steady", f"env_args.terminates={terminates}", "gamma=0.5")
    _, metrics = learn("algorithm=ddpg", *task, *keys, steps=800)
    assert metrics["mean_q"] == pytest.approx(value, abs=0.1 if terminates else 0.02)
    assert metrics["mean_target_q"] == pytest.approx(metrics["mean_q"], abs=0.02)


@pytest.mark.parametrize("algorithm", ["ddpg", "td3", "sac"])
def test_a_view_of_the_past_solves_what_cannot_be_solved_without(algorithm):
    assert score("env=lessons:Echo", f"algorithm={algorithm}", "views.obs=-1:0", steps=1500) > -0.15


@pytest.mark.slow
def test_n_step_returns_do_not_hold_a_policy_to_the_value_of_its_first_steps():
    """The best return is about -2. Drawn from the whole run, returns of 8 steps stay below -7."""
    keys = ("network.hidden=[64, 64]", "ddpg={n_step: 8, batch_size: 128, warmup_steps: 1000, tau: 0.005}")
    task = ("env=docking:Docking", "env_workers=0", "ddpg.replay_size=10000")
    assert score("algorithm=ddpg", *task, *keys, steps=7000) > -5


def test_without_the_view_it_is_not_solved():
    assert score("env=lessons:Echo", "algorithm=ddpg", steps=1500) < -0.4


@pytest.mark.parametrize("shared", [True, False])
def test_an_image_and_a_vector_steer_a_nested_action(shared):
    keys = (f"network={{shared: {shared}, encoder_width: 32}}", "ddpg.learning_rate={start: 2e-3, end: 1e-4}")
    assert score("env=lessons:Reach", "algorithm=td3", *keys, steps=1200) > -1  # either part alone earns -2


@pytest.mark.parametrize("ratio", [0.013, 0.3, 2])
def test_updates_follow_the_steps_after_the_warm_up(ratio):
    model, _ = learn("env=Pendulum-v1", "algorithm=td3", f"ddpg.updates_per_step={ratio}", steps=400)
    assert model.progress.updates == np.floor(ratio * (model.progress.env_steps - 200) + 1e-6)
