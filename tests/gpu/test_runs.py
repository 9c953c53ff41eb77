"""Whole runs, with the learner and the actors on a GPU."""

import json
from pathlib import Path

import numpy as np
import pytest
from builders import mean_return, model_and_collector
from every_algorithm import CASES

ROOT = Path(__file__).parents[2]


def summary():
    return json.loads(Path("run/summary.json").read_text())


def test_cartpole_is_solved(commands, gpu):
    commands.run("train", "ppo-cartpole", f"device={gpu}", f"actor_device={gpu}", "run_dir=run")
    assert mean_return("run") > 400


def test_a_run_with_a_replay_resumes_on_the_other_device(commands, gpu):
    for starts, device in enumerate((gpu, "cpu", gpu), 1):
        started = commands.run(
            "train", *CASES["sac"], f"device={device}", f"steps={500 * starts}", "run_dir=run"
        )
        assert ("Resuming" in started.err) == (starts > 1)
        assert summary()["env_steps"] >= 500 * starts


@pytest.mark.parametrize(
    "keys",
    [
        ["ppo-atari", "steps=8192"],
        [*CASES["alphazero"], "network.encoder=board", "steps=500"],
        [str(ROOT / "examples/a2c.yaml"), "steps=2000"],
    ],
    ids=["atari", "search", "own algorithm"],
)
def test_a_run_finishes_without_a_warning(keys, commands, gpu, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    run = commands.run("train", *keys, f"device={gpu}", f"actor_device={gpu}", "run_dir=run")
    assert summary()["updates"] > 0
    assert "eagerly" not in run.err


@pytest.mark.parametrize("case", ["ppo", "ppo with memory", "ppo with images"])
def test_an_actor_acts_as_on_a_cpu(case, gpu):
    on_cpu, on_gpu = (
        model_and_collector(*CASES[case], f"actor_device={one}")[1].collect() for one in ("cpu", gpu)
    )
    np.testing.assert_array_equal(on_gpu["action"], on_cpu["action"])
    np.testing.assert_allclose(on_gpu["log_prob"], on_cpu["log_prob"], atol=1e-3)
