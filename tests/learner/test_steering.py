"""Calls and kept checkpoints, on a learner in this process. test_live_run.py has the handle."""

import pytest
from builders import resolve
from commands import rows
from steered_envs import UNSTEPPABLE, Stairs

import distrl
from distrl.actor import launcher
from distrl.agent.provenance import weights_digest
from distrl.checkpoint.call_history import NO_CALLS, StoredCall
from distrl.checkpoint.directory import RunDirectory
from distrl.config.sources import gather
from distrl.envs.calls import CallError
from distrl.learner.api import train_until_stopped
from distrl.learner.reporter import Callback
from distrl.learner.steering import Order, Orders, try_calls

SMALL = {"network": {"hidden": [4]}, "compile": "eager", "learner_threads": 1, "actors": 1, "run_dir": "run"}
SMALL |= {"envs_per_actor": 4, "ppo": {"rollout_length": 48, "epochs": 1}, "tensorboard": False}


def train_with_call(method, argument, **keys):
    """Makes the call after the first row."""
    orders, answers, call = Orders(lambda steering: None), [], StoredCall.of(method, [argument], {})
    unsent = [Order(lambda steering: steering.call(call), answers.append, changes_task=True)]
    callback = Callback(lambda row: unsent and orders.waiting.put(unsent.pop()))
    run, _ = train_until_stopped(gather(SMALL, keys), callback, 0.0, orders)
    assert answers == [None]
    return run


@pytest.mark.slow
def test_a_call_reaches_a_simulator_in_the_learner_and_checkpoints_are_kept_by_steps_also_after_resuming():
    keys = {"env": "levelled_envs:tensors", "eval_every": 10_000, "eval_episodes": 4, "keep_every": 500}
    run, directory = train_with_call("set_level", 2, **keys, steps=500), RunDirectory("run")
    assert rows("run")[0]["mean_return"] == 0
    assert rows("run")[-1]["actor_resident"] == 1
    assert run.summary["mean_return"] == run.summary["eval_return"] == 2 * 3
    assert distrl.evaluate(run)["mean_return"] == 2 * 3
    before, after_three = len(rows("run")), weights_digest(directory.latest())
    assert distrl.train(SMALL, **keys, steps=1800).summary["eval_return"] == 2 * 3
    assert {row["mean_return"] for row in rows("run")[before:]} == {2 * 3}

    assert directory.kept_steps() == [572, 1148, 1532]  # a batch has 192 steps, but 188 after an evaluation
    kept = [directory.checkpoint(step) for step in (500, 1000, 1532)]
    assert [one.progress.updates for one in kept] == [3, 6, 8]
    assert weights_digest(kept[0]) == after_three
    assert len(set(map(weights_digest, [*kept, directory.latest()]))) == 4
    assert distrl.load_policy("run", checkpoint=1e3).act([0.0, 0.0]) in (0, 1)
    distrl.train(SMALL, env=keys["env"], steps=1, init_from=kept[1].path, run_dir="next")
    assert RunDirectory("next").latest().progress.origin_steps == 1148


@pytest.mark.slow
def test_a_call_that_ends_every_actor_is_not_saved_with_the_run(monkeypatch, caplog):
    monkeypatch.setattr(launcher, "MAX_CRASHES", 1)
    with pytest.raises(distrl.RunError, match="too high to step"):
        train_with_call("climb", UNSTEPPABLE, env="steered_envs:Stairs", steps=1e6)
    assert "since the call of climb" in caplog.text
    assert RunDirectory("run").latest().progress.calls.count == 0


def test_a_call_is_not_refused_because_the_environment_allows_no_spare_copy(monkeypatch, caplog):
    config, spaces = resolve("env=steered_envs:Stairs")
    history = NO_CALLS.plus([StoredCall.of("climb", [-1], {})])
    with pytest.raises(CallError, match="only upwards"):
        try_calls(config, spaces, history)
    monkeypatch.setattr(Stairs, "__init__", lambda self: open("no-such-device"), raising=False)  # noqa: SIM115
    try_calls(config, spaces, history)
    assert "untried" in caplog.text and "no-such-device" in caplog.text
