import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from builders import mean_return
from commands import free_port, rows, scrape, summary, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distrl
from distrl.checkpoint.directory import RunDirectory


def files(directory):
    return {
        path: path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.mark.slow
def test_defaults_learn_cartpole_and_the_policy_plays_it():
    run = distrl.train(env="CartPole-v1", steps=100_000, deterministic=True)
    policy, env, length, done = distrl.load_policy(run.dir), gym.make("CartPole-v1"), 0, False
    observation, _ = env.reset(seed=0)
    policy.reset()
    while not done:
        observation, _, terminated, truncated, _ = env.step(policy.act(observation))
        length, done = length + 1, terminated or truncated
    assert length >= 475
    assert run.summary["env_steps"] >= 100_000


@pytest.mark.slow
def test_a_loaded_policy_carries_its_normaliser_and_action_bounds():
    run = distrl.train(
        env="toy_envs:Target", steps=20_000, actors=2, deterministic=True, ppo={"rollout_length": 64}
    )
    policy = distrl.load_policy(run.dir)
    actions = [policy.act({"signal": [signal], "noise": 1}) for signal in (999, 1001)]
    np.testing.assert_allclose(actions, [[[8.0]], [[12.0]]], atol=0.3)
    noisy = distrl.load_policy(run.dir, stochastic=True, seed=1)
    assert len({noisy.act({"signal": [999], "noise": 1}).item() for _ in range(5)}) == 5
    with pytest.raises(distrl.InputError, match="signal"):
        policy.act({"noise": 1})


@pytest.mark.slow
@pytest.mark.parametrize("max_lag", [0, 2])
def test_deterministic_runs_give_the_same_bits_whatever_the_timing(max_lag):
    ppo = {"max_lag": max_lag, "rollout_length": 32, "epochs": 2}
    keys = {"env": "toy_envs:Jitter", "steps": 3000, "actors": 3, "deterministic": True, "ppo": ppo}

    def state(name, seed):
        run = distrl.train(run_dir=name, seed=seed, **keys)
        return b"".join(array.tobytes() for array in RunDirectory(run.dir).latest().learning.values())

    assert state("a", 1) == (again := state("b", 1))
    assert max_lag or state("c", 2) != again  # once is enough to show that the seed counts
    assert max(row["policy_lag"] for row in rows("a")) == max_lag


@pytest.mark.slow
def test_the_same_call_resumes_and_another_experiment_changes_nothing():
    keys = {"env": "Pendulum-v1", "run_dir": "run", "ppo": {"learning_rate": {"start": 1e-3, "end": 1e-4}}}
    first = distrl.train(steps=6000, actors=1, **keys)
    before = files("run")
    assert distrl.train(steps=6000, **keys).summary == first.summary
    with pytest.raises(distrl.InputError, match="seed was 0, now 1"):
        distrl.train(steps=12_000, seed=1, **keys)
    assert files("run") == before

    second = distrl.train(steps=12_000, actors=2, **keys)
    assert (first.summary["updates"], second.summary["updates"], second.summary["env_steps"]) == (
        3,
        6,
        12_288,
    )
    rates = [row["learning_rate"] for row in rows("run")]
    assert rates == pytest.approx([1e-3 - 9e-4 * min(2048 * n / 6000, 1) for n in range(6)])
    assert len(list(Path("run/checkpoints").glob("step-*"))) == 2


def test_the_best_policy_is_kept_beside_the_latest():
    run = distrl.train(env="toy_envs:Counter", steps=20_000, ppo={"epochs": 1}, deterministic=True)
    returns = [row["mean_return"] for row in rows(run.dir)]
    assert RunDirectory(run.dir).best().progress.mean_return == max(returns) > returns[-1]


def test_a_users_own_config_in_the_run_directory_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("env: CartPole-v1  # mine\n")
    with pytest.raises(distrl.InputError, match="would overwrite"):
        distrl.train("config.yaml", run_dir=".")
    assert "mine" in (tmp_path / "config.yaml").read_text()


def test_an_environments_traceback_reaches_the_caller():
    with pytest.raises(distrl.RunError, match="gearbox"):
        distrl.train(env="toy_envs:Faulty", env_args={"fault": "raise", "at": 1}, actors=1)


@pytest.mark.slow
def test_a_script_without_a_main_guard_trains_and_ctrl_c_saves_before_it_raises(commands, tmp_path):
    (tmp_path / "beside.py").write_text("from toy_envs import Counter as make\n")
    (tmp_path / "script.py").write_text(
        "import distrl\nprint('started')\n"
        "distrl.train(env='beside:make', steps=1e9, actors=1, run_dir='run')\n"
    )
    script = commands.python("script.py")
    wait_until(lambda: rows("run"))
    script.send_signal(signal.SIGINT)
    assert script.ends_with(-signal.SIGINT).out == "started\n"
    assert summary("run")["status"] == "interrupted"


@pytest.mark.slow
def test_prometheus_the_log_and_tensorboard_hold_the_same_figures(commands):
    port, actor_port = free_port(), free_port()
    keys = ("actors=1", "tensorboard=true", f"metrics_port={port}", f"actor_metrics_port={actor_port}")
    launcher = commands.start("train", "env=toy_envs:Counter", "steps=1e9", "run_dir=run", *keys)
    wait_until(lambda: len(rows("run")) > 1)
    live, actor = scrape(port), scrape(actor_port)
    launcher.terminate()
    launcher.ends_with(143)
    last = rows("run")[-1]
    names = {name.removeprefix("distrl_").replace("_total", "") for name in live}
    assert last.pop("success_rate") is None  # Prometheus has no sample for what is not known
    assert names - {"resident_memory_bytes"} == last.keys() - {"format"}  # memory is read at each scrape
    assert live["distrl_actors_connected"] == 1
    assert actor["distrl_actor_env_steps_total"] >= live["distrl_env_steps_total"] > 0
    assert actor["distrl_actor_phase_seconds_total/env"] > 0
    # Steps are still queued in the last row if the signal came before another update.
    assert last["received_steps"] == sum(
        last[n] for n in ("env_steps", "queued_steps", "discarded_steps/stale", "discarded_steps/run_ended")
    )
    assert last["env_info/step"] == pytest.approx(56 / 21, rel=0.05)  # lengths are uniform on 1 to 6
    events = EventAccumulator("run/tensorboard").Reload().Scalars("mean_return")
    assert [event.value for event in events] == pytest.approx([row["mean_return"] for row in rows("run")])


@pytest.mark.slow
def test_a_slow_reset_loses_no_episode():
    ppo = {"rollout_length": 10, "batch_size": 20, "epochs": 1}
    keys = {"actors": 2, "envs_per_actor": 1, "env_workers": 0, "compile": "eager", "ppo": ppo}
    last = rows(distrl.train(env="sleepy:SlowReset", steps=1500, **keys).dir)[-1]
    assert last["discarded_steps/stale"] == 0
    assert last["episodes"] >= last["env_steps"] // 40 - 1


@pytest.mark.slow
def test_a_copied_run_resumes_from_its_own_config_and_uses_added_actors():
    distrl.train(env="CartPole-v1", steps=1, run_dir="original")
    before = files("original")
    run = distrl.train(shutil.copytree("original", Path("copy")) / "config.yaml", steps=3000, actors=4)
    stored = RunDirectory("copy").latest().config
    assert (run.summary["updates"], stored.envs_per_actor, stored.ppo.batch_size) == (2, 4, 2048)
    assert files("original") == before


def test_an_untidy_environment_trains_and_evaluates():
    distrl.train(env="toy_envs:Loose", **{"env_args.options.pay": 2}, steps=1, actors=1, run_dir="run")
    assert rows("run")[-1]["mean_return"] == 6
    assert mean_return("run") == 6
