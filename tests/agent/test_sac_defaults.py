import shutil
from pathlib import Path

import pytest
from builders import resolve

from distrl.agent import sac_defaults
from distrl.agent.resolution import Request
from distrl.checkpoint.directory import RunDirectory
from distrl.config.sources import from_command_line, gather

PENDULUM = {"env": "Pendulum-v1", "algorithm": "sac"}
STORED = Path(__file__).parents[1] / "fixtures" / "run-format-4-sac"


@pytest.mark.parametrize(("env", "steps"), [("HalfCheetah-v5", 1), ("Hopper-v5", 3), ("lessons:Echo", 1)])
def test_rewards_are_summed_only_where_steps_are_short(env, steps):
    pytest.importorskip("mujoco")
    assert resolve("sac-mujoco", f"env={env}")[0].ddpg.n_step == steps


@pytest.mark.parametrize(("envs", "steps"), [(8, 1), (64, 3)])
def test_a_large_simulator_that_states_no_rate_is_taken_to_have_short_steps(envs, steps):
    keys = "env=examples.tensor_cartpole:TensorCartPole", "algorithm=sac", f"envs_per_actor={envs}"
    assert resolve(*keys)[0].ddpg.n_step == steps


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_a_simulator_is_large_if_all_ranks_together_have_many_environments(algorithm):
    def settings(ranks):
        keys = "env=examples.tensor_cartpole:TensorCartPole", f"envs_per_actor={64 // ranks}"
        return Request(from_command_line((*keys, f"algorithm={algorithm}")), ranks).new_run.algorithm_settings

    assert settings(2) == settings(1)


@pytest.mark.parametrize(
    ("env", "steps", "warmup"),
    [
        ("Pendulum-v1", 1e6, 1000),
        ("Hopper-v5", 1e6, 3000),
        ("Ant-v5", 1e6, 5000),
        ("Ant-v5", 2e4, 2000),
        ("Ant-v5", 3000, 1000),
    ],
)
def test_more_joints_get_a_longer_warm_up_that_leaves_a_short_run_time_to_learn(env, steps, warmup):
    pytest.importorskip("mujoco")
    assert resolve("algorithm=sac", f"env={env}", f"steps={steps}")[0].ddpg.warmup_steps == warmup


@pytest.mark.parametrize(("env", "gain"), [("Humanoid-v5", 4.5), ("HalfCheetah-v5", 1.7)])
def test_actions_weigh_as_much_as_the_observation_in_a_critic(env, gain):
    pytest.importorskip("mujoco")
    assert resolve("sac-mujoco", f"env={env}")[0].ddpg.action_gain == gain


@pytest.mark.parametrize(
    ("keys", "size"), [({}, 256), ({"device": "cpu"}, 128), ({"deterministic": True}, 128)]
)
def test_updates_are_larger_where_a_gpu_will_make_them(keys, size, monkeypatch):
    monkeypatch.setattr(sac_defaults, "has_nvidia_card", lambda: True)
    config = Request(gather(None, PENDULUM | keys)).new_run
    assert (list(config.network.hidden), config.ddpg.batch_size) == ([size, size], size)


def test_a_run_from_a_cpu_resumes_as_it_was_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(sac_defaults, "has_nvidia_card", lambda: False)
    first = Request(gather(None, PENDULUM))
    monkeypatch.setattr(sac_defaults, "has_nvidia_card", lambda: True)
    assert Request(gather(None, PENDULUM)).resumed(first.new_run, first.spaces) == first.new_run


def test_a_run_of_plain_sac_resumes_as_it_was_by_the_command_that_started_it():
    old = Request(gather(None, PENDULUM | {"run_dir": "run", "ddpg": {"normalization": "none"}}))
    assert (old.new_run.ddpg.tau, old.new_run.ddpg.policy_delay) == (0.005, 1)
    assert not old.new_run.ddpg.fixed_norms
    assert (
        Request(gather(None, PENDULUM | {"run_dir": "run"})).resumed(old.new_run, old.spaces) == old.new_run
    )


def test_a_run_that_starts_from_a_stored_one_keeps_its_networks_and_takes_the_new_rates(tmp_path):
    old = RunDirectory(shutil.copytree(STORED, tmp_path / "old")).latest().config
    new = Request(gather(None, PENDULUM)).started_from(old)
    assert (new.network, new.ddpg.normalization, new.ddpg.fixed_norms) == (old.network, "batch", False)
    assert new.ddpg.tau > old.ddpg.tau
