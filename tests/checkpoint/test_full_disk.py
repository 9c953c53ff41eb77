"""Runs on a real disk that fills up."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from commands import free_port, rows, scrape, summary, wait_until
from ranks import start_ranks
from storage import (
    DDPG,
    SMALL,
    fill,
    holds_its_whole_replay,
    next_save,
    rows_until,
    saved_step,
    stored_rows,
    train_through,
)

import distrl
from distrl.checkpoint.directory import RunDirectory
from distrl.offline.datasets.opening import open_dataset

ALPHAZERO = SMALL | {"env": "distrl/TicTacToe-v0", "eval_every": None, "compile": "eager"}
ALPHAZERO["alphazero"] = {"simulations": 2, "warmup_steps": 200, "batch_size": 8}


@pytest.fixture
def ballast(tmp_path, monkeypatch):
    """A file on the small disk at `disk`. Runs have many small blocks of replay, and many rows of metrics."""
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("mounting a small disk needs root on Linux")
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "distrl-test", disk]).returncode:
        pytest.skip("cannot mount a tmpfs")
    monkeypatch.setattr("distrl.replay.blocks.BLOCK_BYTES", 8000)
    monkeypatch.setattr("distrl.learner.reporter._ROW_SECONDS", 0.02)
    yield disk / "ballast"
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def when_waiting():
    """Takes what to do when a learner says that it waits for room."""
    handler, logger = logging.Handler(), logging.getLogger("distrl")

    def arrange(action):
        handler.emit = lambda record: "the run waits" in record.getMessage() and action()
        logger.addHandler(handler)

    yield arrange
    logger.removeHandler(handler)


def names():
    return {path.name for path in Path("disk/run").rglob("[!.]*")}


@pytest.mark.parametrize("keys", [DDPG | {"record": True}, ALPHAZERO], ids=["ddpg", "alphazero"])
def test_a_full_disk_costs_no_file_and_all_is_written_once_there_is_room(ballast, keys):
    seen = []

    def story():
        yield from rows_until(lambda row: row["updates"] and row["env_steps"] > 1000)
        yield from next_save("disk/run")
        before, held = {name for name in names() if "step" not in name}, len(stored_rows("disk/run"))
        while len(seen) < 10 or seen[-1]["checkpoint_failures"] < 3:
            fill(ballast)
            seen.append((yield))
            assert before <= names() and len(stored_rows("disk/run")) >= held > 1000
            assert len(list(Path("disk/run/checkpoints").glob("step-*"))) >= 2
        ballast.unlink()
        yield from next_save("disk/run")

    run = train_through(story(), **keys, run_dir="disk/run")
    written = rows(run.dir)
    assert all(row in written for row in seen)
    assert holds_its_whole_replay(run.dir, written[-1])
    if "record" in keys:
        assert open_dataset("disk/run", {}, False, lambda share: None).steps >= run.summary["env_steps"]


def test_a_replay_that_outgrows_the_disk_is_counted_and_leaves_room_for_checkpoints(ballast, caplog):
    fill(ballast)
    os.truncate(ballast, ballast.stat().st_size - 1_300_000)

    def story():
        yield from rows_until(lambda row: row["checkpoint_failures"])
        held = len(stored_rows("disk/run"))
        for _ in range(3):
            row = yield from next_save("disk/run")
        assert row["replay_size"] > len(stored_rows("disk/run")) >= held > 0
        ballast.unlink()

    run = train_through(story(), **DDPG, run_dir="disk/run")
    assert "Could not write disk/run/replay/block-" in caplog.text
    assert holds_its_whole_replay(run.dir, rows(run.dir)[-1])


def until_the_disk_is_full(ballast, stored):
    yield from rows_until(lambda row: row["mean_return"] and row["updates"])
    yield from next_save("disk/run")
    step = failures = since = -1
    while failures < since + 2:  # a checkpoint that was under way frees the room of an older one
        fill(ballast)
        failures = (yield)["checkpoint_failures"]
        if step != (step := saved_step("disk/run")):
            since = failures
    stored.extend([saved_step("disk/run"), len(stored_rows("disk/run"))])


def test_the_last_save_waits_for_room(ballast, when_waiting):
    when_waiting(ballast.unlink)
    run = train_through(until_the_disk_is_full(ballast, []), **DDPG, run_dir="disk/run")
    assert not ballast.exists()
    assert saved_step(run.dir) == summary(run.dir)["env_steps"] == rows(run.dir)[-1]["env_steps"]
    assert holds_its_whole_replay(run.dir, rows(run.dir)[-1])


def test_a_run_that_ends_or_starts_on_a_disk_that_stays_full_fails_and_keeps_what_it_had(ballast):
    stored, keys = [], DDPG | {"run_dir": "disk/run", "stall_seconds": 4}
    message = "cannot go on: .*No space left on device: 'disk/run/checkpoints/step-"
    with pytest.raises(distrl.RunError, match=message):
        train_through(until_the_disk_is_full(ballast, stored), **keys)
    fill(ballast)
    with pytest.raises(distrl.RunError, match=message):
        distrl.train(**keys, steps=10**6)
    directory = RunDirectory("disk/run")
    assert [directory.latest().progress.env_steps, len(stored_rows("disk/run"))] == stored
    assert stored[1] > 200 and directory.best() and "config.yaml" in names()


def test_several_learners_keep_their_replay_on_a_full_disk_and_follow_their_directory(ballast, commands):
    port = free_port()
    keys = ("-m", "distrl", "train", "env=Pendulum-v1", "algorithm=ddpg", "network.hidden=[8]", "actors=2")
    keys += ("compile=traced", "learner_threads=1", "eval_every=null", "checkpoint_seconds=0.1", "steps=1e9")
    keys += ("ddpg={warmup_steps: 200, updates_per_step: 0.02}", "run_dir=disk/run", f"metrics_port={port}")
    ranks = start_ranks(commands, keys, keys)
    wait_until(lambda: saved_step("disk/run") > 1000)
    held = len(stored_rows("disk/run"))
    wait_until(lambda: fill(ballast) or scrape(port)["distrl_checkpoint_failures_total"] > 2)
    assert len(stored_rows("disk/run")) >= held > 1000
    ballast.unlink()
    moved = Path("disk/run").rename("disk/moved").resolve()
    ranks[1].terminate()
    first, _ = (rank.ends_with(143) for rank in ranks)
    assert f"Stopped and saved at step {saved_step(moved):,} in {moved}" in first.err
    assert holds_its_whole_replay(moved, rows(moved)[-1])
    assert os.listdir("disk") == ["moved"]
