"""What a run says of its policy is what `distrl eval` finds."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from builders import mean_return, model_and_collector
from commands import free_port, rows, summary, wait_until
from ranks import start_ranks

import distrl
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.progress import EvaluatedReturn
from distrl.core.script_code import PickledCode, using
from distrl.evaluation.episodes import evaluate

SMALL = {"network": {"hidden": [8]}, "compile": "eager", "learner_threads": 1, "actors": 1, "run_dir": "run"}
PPO = SMALL | {"ppo": {"rollout_length": 8, "epochs": 1}}
KEYS = ("network.hidden=[8]", "compile=eager", "learner_threads=1", "ppo={rollout_length: 8, epochs: 1}")


def test_wins_that_end_first_neither_stop_a_run_nor_choose_its_best_policy():
    run = distrl.train(PPO, env="uneven_envs:Lottery", envs_per_actor=320, steps=40_000, stop_return=0.95)
    assert run.summary["env_steps"] >= 40_000
    means = [row["mean_return"] for row in rows("run") if row["mean_return"] is not None]
    np.testing.assert_allclose([*means, RunDirectory("run").best().progress.mean_return], 0.5, atol=0.12)


def test_a_goal_that_only_the_noise_reaches_does_not_stop_the_run(caplog):
    caplog.set_level(logging.INFO)
    run = distrl.train(PPO, env="uneven_envs:Restless", steps=1280, stop_return=0.3, deterministic=True)
    assert run.summary["env_steps"] == 1280
    assert run.summary["mean_return"] > 0.3 > run.summary["eval_return"] == mean_return("run") == 0
    assert "scores 0 (standard error 0) over 5 episodes, which does not confirm" in caplog.text


def test_a_goal_that_only_the_noise_misses_stops_the_run_after_half_of_its_steps():
    run = distrl.train(PPO, env="uneven_envs:Steady", steps=2560, stop_return=0.99, deterministic=True)
    assert run.summary["env_steps"] == 1280
    assert run.summary["mean_return"] < 0.99 < run.summary["eval_return"] == mean_return("run") == 1


def test_a_late_attempt_at_the_goal_does_not_replace_an_earlier_peak(caplog):
    caplog.set_level(logging.INFO)
    keys = {"envs_per_actor": 1, "ppo": {"rollout_length": 64, "learning_rate": 0.001}, "deterministic": True}
    distrl.train(SMALL | keys, env="uneven_envs:Collapsing", steps=4000, stop_return=2)
    assert "which does not confirm" in caplog.text
    assert RunDirectory("run").best().progress.env_steps < 1000
    assert (distrl.load_policy("run", checkpoint="best").act(0), distrl.load_policy("run").act(0)) == (0, 1)


@pytest.mark.slow
def test_a_stop_is_confirmed_by_the_remote_actors_of_any_rank_and_stays_finished(commands):
    port = free_port()
    keys = ("learner", "env=uneven_envs:Restless", "env_args.pay=1e-7", "stop_return=1e-7", *KEYS)
    keys += (f"listen=tcp://127.0.0.1:{port}", "linger_seconds=0", "run_dir=run")
    actors = commands.start("actor", f"--learner=tcp://127.0.0.1:{port + 1}", "--count", 2)
    first, second = start_ranks(commands, *[("-m", "distrl", *keys)] * 2)
    assert "1.000e-7 while exploring and 1.000e-7 in the final evaluation" in first.ends_with(0).out
    second.ends_with(0), actors.ends_with(0)
    latest, best = RunDirectory("run").latest().progress, RunDirectory("run").best().progress
    assert latest.evaluation == best.evaluation
    assert (latest.evaluation.version, latest.evaluation.episodes) == (latest.version, 20)
    before = summary("run")
    assert distrl.train("run/config.yaml").summary == before


def test_the_closing_evaluation_is_of_the_final_policy_and_evaluations_choose_the_best():
    """With a negative weight on the reward, training makes the policy worse."""
    keys = {"env": "uneven_envs:Aim", "steps": 1280, "eval_every": 10**6}
    run = distrl.train(PPO, rewards={"env": -1e6}, deterministic=True, **keys)
    assert run.summary["eval_return"] == rows("run")[-1]["eval_return"] == mean_return("run", 3)
    best = RunDirectory("run").best()
    assert best.progress.env_steps == 0
    assert evaluate(best, 3, 0, False, None).mean_return > run.summary["eval_return"]


@pytest.mark.parametrize(("weight", "is_first_best"), [(1e6, False), (-1e6, True)])
def test_a_best_policy_whose_evaluation_was_cut_competes_again_on_whole_episodes(weight, is_first_best):
    """Evaluations are cut at 1,000 steps, which flatters them, until the first episode has ended."""
    keys = {"env": "uneven_envs:Toll", "envs_per_actor": 1, "eval_every": 1000, "eval_episodes": 1}
    keys |= {"ppo": {"rollout_length": 128, "epochs": 1}, "gamma": 0, "deterministic": True}
    run = distrl.train(SMALL, steps=1280, rewards={"env": weight}, **keys)
    best = RunDirectory("run").best()
    assert best.progress.evaluation.mean == evaluate(best, 1, 0, False, None).mean_return
    assert best.progress.evaluation.mean >= run.summary["eval_return"]
    assert (best.progress.version == 0) == is_first_best
    assert all(row.get("eval_return", -2000) < -1050 for row in rows("run"))


def test_a_task_that_never_ends_gets_a_best_policy_but_no_whole_return():
    keys = {"env": "uneven_envs:Toll", "env_args": {"length": None}, "eval_every": 1000, "eval_episodes": 1}
    run = distrl.train(PPO, steps=256, run_dir="run", **keys)
    summary = run.summary
    assert (summary.get("eval_return"), summary["eval_max_steps"]) == (None, 1000)
    assert RunDirectory("run").best().progress.evaluation.mean >= summary["eval_capped_return"]
    assert rows(run.dir)[-1]["eval_capped_return/1000"] == summary["eval_capped_return"]


def test_cut_episodes_confirm_a_goal_of_rewards_but_not_one_of_costs():
    def confirms(mean):
        found = EvaluatedReturn(version=1, episodes=20, mean=mean, standard_error=0, is_cut=True)
        return found.confirms(mean - 1)

    assert (confirms(10_000), confirms(-10_000)) == (True, False)


def test_a_run_without_an_update_fails_until_it_has_had_one():
    keys = SMALL | {"env": "uneven_envs:Aim", "algorithm": "ddpg", "ddpg": {"warmup_steps": 200}}
    for _ in range(2):
        with pytest.raises(distrl.RunError, match=r"before its first update.*beyond warmup_steps \(200\)"):
            distrl.train(keys, steps=100)
        assert summary("run")["status"] == "failed"
    run = distrl.train(keys, steps=10**6, callback=lambda row: row["updates"] > 0)
    assert run.summary["eval_return"] == mean_return("run", 3)


def test_actors_that_cannot_evaluate_end_the_run_with_their_error():
    with pytest.raises(distrl.RunError, match=r"(?s)stop_return=null.*no licence left"):
        distrl.train(PPO, env="uneven_envs:Aim", env_args={"has_spare": False}, stop_return=-1)


@pytest.mark.slow
def test_a_deterministic_run_stops_when_a_remote_actor_leaves(commands):
    address = f"tcp://127.0.0.1:{free_port()}"
    keys = ("env=CartPole-v1", "deterministic=true", "actors=2", "steps=1e9", "run_dir=run", *KEYS)
    learner = commands.start("learner", *keys, f"listen={address}")
    actors = [commands.start("actor", "--learner", address) for _ in range(2)]
    wait_until(lambda: rows("run"))
    actors[0].kill()
    assert "needs all its actors: one has left" in learner.ends_with(1).err
    assert summary("run")["status"] == "failed"


@pytest.mark.parametrize(("limit", "mean_length"), [(10_050, None), (None, 10_050), (None, None)])
def test_a_long_episode_is_not_cut_if_it_has_a_time_limit_is_usual_or_ends_in_a_trial(limit, mean_length):
    def make():
        env = gym.make("Pendulum-v1").unwrapped
        env.spec, steps = None, itertools.cycle(range(1, 10_051))
        env.step = lambda action: (
            np.zeros(3, np.float32),
            1.0,
            next(steps) == 10_050 and not limit,
            False,
            {},
        )
        return gym.wrappers.TimeLimit(env, limit) if limit else env

    stored = RunDirectory(Path(__file__).parents[1] / "fixtures/run-format-4-ppo").latest()
    stored.progress.mean_episode_length = mean_length
    stored = replace(stored, config=stored.config.model_copy(update={"env": "__main__:make"}))
    with using(PickledCode("__main__:make", make)):
        assert evaluate(stored, 1 if limit or mean_length else 2, 0, False, None).mean_return == 10_050


@pytest.mark.parametrize(
    "keys",
    [
        ["env=CartPole-v1", "network.memory=4", "views={obs: '-1:0', reward: -1}"],
        ["env=toy_envs:Strict", "env_args.source=method"],
    ],
)
def test_episodes_side_by_side_are_those_played_one_by_one(keys):
    policy = model_and_collector(*keys, mode="eager")[0].policy_snapshot()
    assert evaluate(policy, 7, 3, False, 12, copies=3) == evaluate(policy, 7, 3, False, 12)


def test_without_evaluations_best_does_not_stay_where_exploring_first_won_every_time():
    run = distrl.train(env="uneven_envs:Grid", steps=40_000, actors=1, deterministic=True)
    assert evaluate(RunDirectory(run.dir).best(), 1, 0, False, None).mean_return == 1
