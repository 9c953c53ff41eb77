"""DDPG and its variations, as real processes."""

import logging
from pathlib import Path

import numpy as np
import pytest
from commands import free_port, rows, scrape, summary, wait_until
from lessons import Echo

import distrl
from distrl.checkpoint.directory import RunDirectory

SMALL = {"network": {"hidden": [8]}, "compile": "traced", "learner_threads": 1}
KEYS = ("env=Pendulum-v1", "algorithm=ddpg", "network.hidden=[8]", "compile=traced", "learner_threads=1")

# An update asks whether to stop before each group of gradient steps. The signal comes after its first group.
STOPPED_IN_AN_UPDATE = """
import itertools, signal
from distrl.cli.main import main
from distrl.learner.distributed.coordinator import RankCoordinator
from distrl.learner.state import TrainState

questions = iter(())

def update(state, batch, update=TrainState.update):
    global questions
    questions = itertools.count()
    metrics = update(state, batch)
    questions = iter(())
    return metrics

def must_stop(coordinator, must_stop=RankCoordinator.must_stop):
    if next(questions, None) == 1:
        signal.raise_signal(signal.SIGTERM)
    return must_stop(coordinator)

TrainState.update, RankCoordinator.must_stop = update, must_stop
main()
"""


def test_ddpg_learns_and_evaluates_itself_on_an_actor():
    keys = SMALL | {"network": {"hidden": [32, 32]}, "views": {"obs": "-1:0"}, "deterministic": True}
    keys |= {"ddpg": {"batch_size": 64, "warmup_steps": 500, "tau": 0.1}, "eval_episodes": 100}
    run = distrl.train(env="lessons:Echo", algorithm="ddpg", steps=2000, eval_every=250, **keys)
    policy, env, total = distrl.load_policy(run.dir), Echo(), 0
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(2):
            observation, reward, *_ = env.step(policy.act(observation))
            total += reward / 10
    assert total > -0.15
    returns = [row["eval_return"] for row in rows(run.dir) if "eval_return" in row]
    assert returns[0] < -0.4 < -0.15 < returns[-1] == run.summary["eval_return"]
    assert rows(run.dir)[-1].keys() >= {
        *("policy_loss", "critic_loss", "policy_gradient_norm", "critic_gradient_norm", "mean_q"),
        *("mean_target_q", "noise_scale", "replay_fill"),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("actors", "ratio"), [(1, 0.25), (4, 0.25)])
def test_updates_per_step_hold_whatever_the_number_of_actors(actors, ratio):
    ddpg = {"updates_per_step": ratio, "warmup_steps": 500, "batch_size": 8}
    run = distrl.train(env="Pendulum-v1", algorithm="td3", actors=actors, steps=8000, ddpg=ddpg, **SMALL)
    last = rows(run.dir)[-1]
    assert last["updates"] / (last["received_steps"] - 500) == pytest.approx(ratio, rel=0.02)


@pytest.mark.slow
def test_a_deterministic_run_repeats_bit_for_bit():
    keys = {
        "env": "Pendulum-v1",
        "algorithm": "sac",
        "actors": 2,
        "steps": 1500,
        "deterministic": True,
        **SMALL,
    }
    first, second = (RunDirectory(distrl.train(run_dir=name, **keys).dir).latest() for name in "ab")
    np.testing.assert_equal(first.learning, second.learning)


@pytest.mark.slow
def test_after_kill_9_the_learner_resumes_with_its_replay(commands, caplog):
    port = free_port()
    keys = ("train", *KEYS, "run_dir=run", "ddpg={prioritized: true, batch_size: 8}", f"metrics_port={port}")
    learner = commands.start(*keys, "actors=1", "checkpoint_seconds=0.1")
    wait_until(lambda: scrape(port).get("distrl_replay_size", 0) > 2000)
    wait_until(lambda: max(int(path.stem[5:]) for path in Path("run/checkpoints").glob("step-*")) > 2000)
    learner.kill()
    learner.wait()
    saved = RunDirectory("run").latest().progress
    distrl.train("run/config.yaml", steps=saved.env_steps + 1)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert rows("run")[-1]["replay_size"] > summary("run")["env_steps"] > saved.env_steps
    assert summary("run")["updates"] == summary("run")["env_steps"] - 1000

    (block,) = Path("run/replay").iterdir()
    block.write_bytes(block.read_bytes()[:-1])
    before = summary("run")
    distrl.train("run/config.yaml", steps=before["env_steps"] + 1)
    assert block.name in caplog.text
    assert summary("run")["updates"] == before["updates"]  # it warms up again


@pytest.mark.slow
def test_a_stop_does_not_wait_for_a_fragments_updates(commands):
    """They would take hours. Those that are owed go into the checkpoint."""
    keys = ("actors=1", "envs_per_actor=1000", "ddpg={updates_per_step: 1000, warmup_steps: 16000}")
    learner = commands.python(
        "-c", STOPPED_IN_AN_UPDATE, "train", *KEYS, *keys, "eval_every=null", "run_dir=run"
    )
    learner.ends_with(143)
    saved = RunDirectory("run").latest()
    made, owed = saved.progress.updates, saved.learning["shares"][0]
    assert 0 < made < owed
    assert made + owed == 1000 * (saved.progress.env_steps - 16_000)


@pytest.mark.slow
def test_a_replay_that_cannot_be_written_costs_no_checkpoint_and_an_endless_episode_is_cut(caplog):
    Path("run").mkdir()
    Path("run/replay").touch()
    keys = {"env": "gymnasium.envs.classic_control:PendulumEnv", "algorithm": "ddpg", "eval_every": 100}
    distrl.train(**keys, **SMALL, ddpg={"warmup_steps": 190}, steps=200, actors=1, run_dir="run")
    assert RunDirectory("run").latest().progress.env_steps >= 200
    assert caplog.text.count("Could not write run/replay/block-0") == 1
    assert caplog.text.count("had not ended after 1000 steps") == 1
