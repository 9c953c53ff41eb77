"""Recording and off-policy evaluation, with real commands."""

import csv
import json
import resource
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builders import model_and_collector, resolve
from commands import free_port, rows, scrape, summary, wait_until
from logged import Lake, episodes_of, write_table

import distrl
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.directory import checkpoint_at
from distrl.datasets.frames import framed
from distrl.datasets.opening import open_dataset
from distrl.evaluation.episodes import evaluate
from distrl.evaluation.recording_policy import RecordingPolicy
from distrl.learner import episode_writer
from distrl.ope.background import BackgroundOPE

LAKE, FIXTURES = Lake(), Path(__file__).parents[1] / "fixtures"
TRAIN = {"env": "FrozenLake-v1", "actors": 1, "deterministic": True}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A policy early in training, and the same run later."""
    home = tmp_path_factory.mktemp("runs")
    distrl.train(TRAIN, steps=2000, run_dir=home / "good")
    shutil.copytree(home / "good", home / "poor")
    distrl.train(TRAIN, steps=50_000, run_dir=home / "good", record=True)
    return home / "poor", home / "good"


@contextmanager
def file_size_limit(size):
    """As a full disk does, it lets a write fail half way."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def true_value(run):
    return LAKE.value(np.eye(4)[[distrl.load_policy(run).act(state) for state in range(16)]])


@pytest.mark.slow
def test_policies_are_ranked_from_what_training_recorded_and_match_dynamic_programming(runs, commands):
    poor, good = runs
    arguments = "--policy", poor, "--policy", good, "--greedy", "--estimator", "dm", "wis"
    found = json.loads(commands.run("ope", good, *arguments, "--json", "--per-episode", "each.csv").out)
    assert [one["policy"] for one in found["ranking"]] == [str(good), str(poor)]
    for one in found["ranking"]:
        assert one["target"] == "greedy" and "is" not in one
        assert one["wis"].keys() >= {"v_behavior", "v_target", "v_gain", "interval"}
        assert one["dm"]["v_target"] == pytest.approx(true_value(one["policy"]), abs=0.05)
    each = [
        row for row in csv.DictReader(Path("each.csv").read_text().splitlines()) if row["policy"] == str(good)
    ]
    best = found["ranking"][0]
    assert np.mean([float(row["dm_v_target"]) for row in each]) == pytest.approx(best["dm"]["v_target"])
    assert distrl.ope(good, distrl.load_policy(good), greedy=True).summary["dm"] == best["dm"]


def test_a_policy_has_weights_of_one_on_its_own_episodes(runs, commands):
    _, good = runs
    record = "eval", good, "--stochastic", "--record", "logs/own", "--episodes"
    played = json.loads(commands.run(*record, 60, "--json").out)
    assert (
        "Added 20 episodes" in (again := commands.run(*record, 80).err)
        and "60 episodes were already" in again
    )
    text = commands.run("ope", "logs/own", "--policy", good).out
    assert "80 episodes" in text and "as a stochastic policy" in text and "They do not cover" in text
    assert "Effective sample size: 80.0. Largest weight: 1." in text
    undiscounted = distrl.ope("logs/own", good, gamma=1)
    assert undiscounted.episodes["is_v_target"][:60].mean() == pytest.approx(played["mean_return"], rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": [0, 1, 16]}, "observation is outside the policy's space at row 4"),
        ({"obs": [[0, 0]] * 3}, "observation at row 2 has 2 values, but the policy takes 1"),
        ({"action": [0, 4, 0.5]}, r"not one of the policy's \(0 to 3\) at row 3; row 4"),
        ({"action": [[0, 0]] * 3}, "action at row 2 has 2 values"),
        ({"prob": [1, 25, 1]}, "action_prob is above 1 at row 3"),
    ],
)
def test_logs_that_do_not_fit_the_policy_are_reported_by_row(runs, change, message):
    columns = {"obs": [0, 1, 2], "action": [0, 1, 2], "reward": [0, 0, 1], "prob": [1, 1, 1]} | change
    with pytest.raises(distrl.InputError, match=f"logs.csv: .*{message}"):
        distrl.ope(write_table("logs.csv", episodes_of([3], **columns)), runs[0])


@pytest.mark.slow
def test_mistakes_end_with_status_2_and_no_traceback(runs, commands):
    poor, good = runs
    for arguments, message in (
        (("ope", "absent.csv", "--policy", good), "not a file"),
        (("ope", good, "--policy", good, "--estimator", "dmm"), "Did you mean 'dm'"),
        (("ope", good, "--policy", good, poor), "--policy before each"),
        (("ope", good, "--policy", FIXTURES / "run-format-4-ppo"), "but the policy takes"),
        (("eval", good, "--record", good / "config.yaml"), "not a recording"),
        (("eval", FIXTURES / "run-format-4", "--record", "games"), "depends on its opponent"),
    ):
        error = commands.run(*arguments, status=2).err
        assert message in error and "Traceback" not in error


def test_a_run_refuses_a_dataset_that_does_not_fit_before_it_starts(runs):
    with pytest.raises(distrl.InputError, match="but the policy takes"):
        distrl.train(env="CartPole-v1", run_dir="run", ope_dataset=runs[1])
    assert not Path("run/checkpoints").exists()


def test_a_run_does_not_record_over_its_own_files():
    with pytest.raises(distrl.InputError, match="needs for itself"):
        distrl.train(TRAIN, run_dir="run", record="run/metrics.jsonl")


@pytest.mark.slow
def test_a_run_exports_estimates_and_its_recording_survives_a_kill(commands):
    logs, port = (
        write_table("lake.csv", LAKE.log(LAKE.soft_best(0.5), 1000, np.random.default_rng(0))),
        free_port(),
    )
    keys = (
        "env=FrozenLake-v1",
        "actors=1",
        "run_dir=run",
        "record=own",
        f"ope_dataset={logs}",
        "compile=traced",
    )
    first = commands.start("train", *keys, f"metrics_port={port}", "checkpoint_seconds=0.2")
    wait_until(lambda: scrape(port).get("distrl_ope_env_steps"))
    figures = scrape(port)
    first.kill()
    first.wait()
    assert (
        figures["distrl_ope_value_low/dm"]
        < figures["distrl_ope_value/dm"]
        < figures["distrl_ope_value_high/dm"]
    )
    kept = open_dataset("own", {}, False, lambda share: None)
    assert kept.count >= figures["distrl_recorded_episodes_total"] > 0

    distrl.train("run/config.yaml", steps=rows("run")[-1]["env_steps"] + 1)
    after, last = open_dataset("own", {}, False, lambda share: None), summary("run")
    assert after.count > kept.count and (after.reward[: kept.steps] == kept.reward).all()
    assert last["ope_env_steps"] == last["env_steps"]
    expected = distrl.ope(logs, "run").summary
    for name in ("dm", "dr"):
        value = expected[name]["v_target"]
        assert (
            last[f"ope_value/{name}"]
            == rows("run")[-1][f"ope_value/{name}"]
            == pytest.approx(value, abs=1e-6)
        )


def test_a_run_whose_recording_lacks_steps_is_saved_and_fails(runs):
    # A frame that is never read makes the recording larger than any other file of the run.
    Path("own").write_bytes((runs[1] / "episodes.distrl").read_bytes() + framed(bytes(64 << 20)))
    with (
        file_size_limit(Path("own").stat().st_size),
        pytest.raises(distrl.RunError, match=r"own lacks .* steps"),
    ):
        distrl.train(TRAIN, steps=1, run_dir="run", record="own")
    assert summary("run")["status"] == "finished" and distrl.load_policy("run")


def test_eval_fails_if_its_recording_is_cut_short_meanwhile(monkeypatch):
    def save_and_cut(policy, seed, save=RecordingPolicy.save):
        save(policy, seed)
        Path("played").write_bytes(b"")

    monkeypatch.setattr(RecordingPolicy, "save", save_and_cut)
    with pytest.raises(distrl.RunError, match="cut episodes off played"):
        evaluate(checkpoint_at(FIXTURES / "run-format-4-ppo"), 2, 0, True, 5, record=Path("played"))


def test_steps_that_could_not_be_written_are_written_later(monkeypatch):
    config, spaces = resolve("env=CartPole-v1", "envs_per_actor=2", "ppo.rollout_length=16", "record=own")
    _, rollout = model_and_collector(
        "env=CartPole-v1", "envs_per_actor=2", "ppo.rollout_length=16", "record=own"
    )
    with closing(episode_writer.EpisodeWriter(config, AgentSpec(config, spaces))) as writer:

        def add():
            steps = rollout.collect().steps
            writer.add(*rollout.recorder.chunks())
            return steps

        with file_size_limit(Path("own").stat().st_size + 100):
            steps = add() + add()
        steps += add()
        writer.require_complete()
        assert open_dataset("own", {}, False, lambda share: None).steps == steps
        monkeypatch.setattr(episode_writer, "MAX_WAITING_BYTES", 0)
        with file_size_limit(Path("own").stat().st_size):
            lost = add()
        add()
        with pytest.raises(distrl.RunError, match=f"lacks {lost} steps"):
            writer.require_complete()


def test_an_earlier_checkpoints_estimate_does_not_stand_for_the_last(runs, caplog):
    logs = write_table("lake.csv", LAKE.log(LAKE.soft_best(0.5), 50, np.random.default_rng(0)))
    with closing(BackgroundOPE(Path("work"))) as background:

        def final(run):
            stored = checkpoint_at(str(run))
            background.submit(replace(stored, config=stored.config.model_copy(update={"ope_dataset": logs})))
            background.finish(lambda: False)
            return background.final

        assert "ope_value/dm" in final(runs[0])
        Path("work").write_text("in the way")
        assert final(runs[1]) == {} and "The last checkpoint's value could not be estimated" in caplog.text


@pytest.mark.slow
def test_a_run_exports_no_estimate_that_the_logs_cannot_support():
    logs = write_table("left.csv", LAKE.log(np.tile([1.0, 0, 0, 0], (16, 1)), 100, np.random.default_rng(0)))
    distrl.train(TRAIN, steps=1, run_dir="run", ope_dataset=logs)
    for row in (summary("run"), rows("run")[-1]):
        assert row["ope_unsupported_share"] == pytest.approx(0.75, abs=0.1)
        assert {value for name, value in row.items() if name.startswith("ope_value")} == {None}
