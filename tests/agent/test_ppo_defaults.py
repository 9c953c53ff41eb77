import pytest
from builders import resolve, trained_here
from toy_envs import TAXI

from distrl.agent.resolution import Request
from distrl.algorithms.ppo.settings import PPOSettings
from distrl.config.sources import from_command_line
from distrl.evaluation.episodes import evaluate

NEW_KEYS = "max_kl", "advantage_floor", "correlation_time", "correlated_steps"
SIMULATOR = "env=tensor_envs:Wandering", "env_args.does=box"


def has_plain_settings(config):
    keys = *NEW_KEYS, "gae_lambda"
    return all(getattr(config.ppo, key) == getattr(PPOSettings(), key) for key in keys)


@pytest.mark.parametrize(
    ("env", "limit", "gamma"),
    [
        *(("Pendulum-v1", *one) for one in [(20, 0.99), (500, 0.99), (700, 0.993), (5000, 0.995)]),
        *(("FrozenLake-v1", *one) for one in [(100, 0.99), (200, 0.995)]),
        (TAXI, 200, 0.995),
        ("Blackjack-v1", 200, 0.99),
    ],
)
def test_the_discount_suits_the_time_limit(env, limit, gamma):
    assert resolve(f"env={env}", f"env_args.max_episode_steps={limit}")[0].gamma == gamma


def test_other_algorithms_keep_their_discount():
    assert resolve("env=MountainCarContinuous-v0", "algorithm=td3")[0].gamma == 0.99


@pytest.mark.parametrize("env", ["MountainCarContinuous-v0", "FrozenLake8x8-v1"])
def test_a_run_that_was_stored_with_other_defaults_resumes_with_those(env):
    keys = f"env={env}", "run_dir=run"
    new, spaces = resolve(*keys)
    old = {"gamma": 0.99, "ppo": {"batch_size": new.ppo.batch_size}}
    stored = type(new).model_validate(new.plain() | old)
    assert has_plain_settings(stored) and not has_plain_settings(new)
    assert Request(from_command_line(keys)).resumed(stored, spaces) == stored
    assert Request(from_command_line(keys)).resumed(new, spaces) == new


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("Reacher-v5", (0.5, 12, 10, 0)),
        ("Hopper-v5", (1, 0, 5, 0.05)),
        ("Walker2d-v5", (0.67, 0, 5, 0.05)),
        ("Humanoid-v5", (0.5, 0, 5, 0.05)),
    ],
)
def test_several_joints_get_more_noise_that_is_independent_and_fewer_epochs(env, expected):
    pytest.importorskip("mujoco")
    settings = resolve(f"env={env}")[0].ppo
    assert (
        settings.initial_std,
        settings.correlation_time,
        settings.epochs,
        settings.bounds_weight,
    ) == expected


def test_a_large_simulator_gets_none_of_the_settings_for_small_tasks_unless_it_began_small():
    small, spaces = resolve(*SIMULATOR, "envs_per_actor=8", "run_dir=run")
    large = Request(from_command_line([*SIMULATOR, "envs_per_actor=64", "run_dir=run"]))
    assert has_plain_settings(large.new_run) and not has_plain_settings(small)
    assert large.resumed(small, spaces).ppo == small.ppo


def test_a_run_that_starts_from_a_trained_policy_has_independent_noise():
    old, _ = resolve("env=Pendulum-v1")
    new = Request(from_command_line(["env=Pendulum-v1", "init_from=old"])).started_from(old)
    assert new.ppo.correlation_time == 0 < old.ppo.correlation_time


@pytest.mark.parametrize(
    ("keys", "time"), [("steps=3e5", 12), ("steps=1e5", 0), ("steps=1e5 ppo.correlated_steps=2e4", 12)]
)
def test_a_short_run_has_independent_noise_unless_it_says_how_long_to_correlate(keys, time):
    assert resolve("env=Pendulum-v1", *keys.split())[0].ppo.correlation_time == time


def test_several_joints_have_correlated_noise_if_the_run_says_for_how_long():
    pytest.importorskip("mujoco")
    assert resolve("env=Hopper-v5", "ppo.correlated_steps=2e5")[0].ppo.correlation_time == 12


def test_a_short_run_that_resumes_with_more_steps_keeps_its_noise():
    short, spaces = resolve("env=Pendulum-v1", "run_dir=run", "steps=3e4")
    longer = Request(from_command_line(["env=Pendulum-v1", "run_dir=run"])).resumed(short, spaces)
    assert longer.ppo == short.ppo


@pytest.mark.slow
def test_the_tutorials_short_run_learns():
    """Doing nothing earns -25, and with correlated noise throughout the run earns about -17."""
    policy = trained_here(env="docking:Docking", env_workers=0, steps=30_000)
    assert evaluate(policy, 20, 0, False, None).mean_return > -5
