"""Episodes of any length are recorded whole, by real actors and by `eval`."""

import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from capped import run_capped

import distrl
from distrl.agent.policy import load_checkpoint
from distrl.datasets.opening import open_dataset
from distrl.evaluation.episodes import evaluate

KEYS = {
    "env": "film:Film",
    "connectors": [{"resize": {"size": 4}}, "preprocess"],
    "network": {"encoder": "none", "hidden": [4]},
    "ppo": {"rollout_length": 16, "epochs": 1},
    "envs_per_actor": 1,
    "compile": "eager",
    "eval_every": None,
    "run_dir": "run",
    "record": True,
}
LENGTH = 270  # steps of 1 MiB


def checked(name):
    logs = open_dataset(name, {}, False, lambda share: None)
    pictures = logs.obs["obs"].reshape(logs.steps, -1)
    for value in (pictures.min(1), pictures.max(1)):
        np.testing.assert_array_equal(value, logs.time % 256)
    np.testing.assert_array_equal(logs.reward, logs.reward[logs.starts][logs.episode])
    return logs


def is_actor(process):
    try:
        return "distrl.actor.process" in process.cmdline()
    except psutil.NoSuchProcess:  # also a zombie, which an earlier test may have left
        return False


def record_with_eval(path):
    return evaluate(load_checkpoint("run", "latest"), 1, 0, True, LENGTH, record=Path(path)).mean_length


@pytest.mark.slow
def test_an_episode_of_over_256_mib_is_recorded_whole_in_training_and_by_eval_in_less_memory():
    distrl.train(KEYS, env_args={"side": 1024, "length": LENGTH}, actors=1, steps=LENGTH + 2)
    logs = checked("run")
    assert (logs.lengths[0], logs.is_cut[0], logs.is_open[0]) == (LENGTH, False, False)
    assert run_capped(record_with_eval, ["played"], megabytes=150, cpu_seconds=60) == [LENGTH]
    logs = checked("played")
    assert (logs.lengths.tolist(), logs.is_cut[0], logs.is_open[0]) == ([LENGTH], False, False)
    estimates = distrl.ope("played", "run", estimators=["wis"], gamma=1).summary
    np.testing.assert_allclose(estimates["wis"]["v_behavior"], LENGTH * logs.reward[0])
    shutil.rmtree("run")
    Path("played").unlink()


@pytest.mark.slow
def test_episodes_of_several_chunks_stay_apart_when_an_actor_is_killed_and_the_run_resumes():
    """Each fragment takes two chunks, and no fragment ends where an episode does."""
    keys = KEYS | {"env_args": {"side": 256, "length": 101}, "ppo": {"rollout_length": 70, "epochs": 1}}
    killed = []

    def kill_one_of_two(row):
        if row["episodes"] >= 3 and not killed and row["actors_connected"] == 2:
            killed.append(next(filter(is_actor, psutil.Process().children())))
            killed[0].kill()
        return row["actors_lost"] > 0

    steps = distrl.train(keys, actors=2, steps=5000, callback=kill_one_of_two).summary["env_steps"]
    before = checked("run")
    distrl.train(keys, actors=1, steps=steps + 200)
    after = checked("run")
    assert killed and before.steps >= steps and after.steps >= before.steps + 200 and before.is_open.any()
    assert after.lengths[: before.count].tolist() == before.lengths.tolist()
    assert ((after.lengths == 101) != after.is_open).all() and not after.is_open[before.count]
    shutil.rmtree("run")
