"""Runs on a real disk that fills up."""

import logging
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from builders import model_and_collector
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
from distrl.checkpoint.saver import Saver
from distrl.core.interfaces import Hardware
from distrl.datasets.opening import open_dataset
from distrl.learner.state import TrainState
from distrl.replay.buffer import LOST, STEP

ALPHAZERO = SMALL | {"env": "distrl/TicTacToe-v0", "eval_every": None, "compile": "eager"}
ALPHAZERO["alphazero"] = {"simulations": 2, "warmup_steps": 200, "batch_size": 8}


@pytest.fixture
def filler(tmp_path, monkeypatch):
    """A file on the small disk at `disk`. Runs have many small blocks of replay, and many rows of metrics."""
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("mounting a small disk needs root on Linux")
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "distrl-test", disk]).returncode:
        pytest.skip("cannot mount a tmpfs")
    monkeypatch.setattr("distrl.replay.blocks.BLOCK_BYTES", 8000)
    monkeypatch.setattr("distrl.learner.reporter._ROW_SECONDS", 0.02)
    yield disk / "filler"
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


@pytest.mark.slow
@pytest.mark.parametrize("keys", [DDPG | {"record": True}, ALPHAZERO], ids=["ddpg", "alphazero"])
def test_a_full_disk_costs_no_file_and_all_is_written_once_there_is_room(filler, keys):
    seen = []

    def story():
        yield from rows_until(lambda row: row["updates"] and row["env_steps"] > 1000)
        yield from next_save("disk/run")
        before, held = {name for name in names() if "step" not in name}, len(stored_rows("disk/run"))
        while len(seen) < 10 or seen[-1]["checkpoint_failures"] < 3:
            fill(filler)
            seen.append((yield))
            assert before <= names() and len(stored_rows("disk/run")) >= held > 1000
            assert len(list(Path("disk/run/checkpoints").glob("step-*"))) >= 2
        filler.unlink()
        yield from next_save("disk/run")

    run = train_through(story(), **keys, run_dir="disk/run")
    written = rows(run.dir)
    assert all(row in written for row in seen)
    assert holds_its_whole_replay(run.dir, written[-1])
    if "record" in keys:
        assert open_dataset("disk/run", {}, False, lambda share: None).steps >= run.summary["env_steps"]


def test_a_replay_that_outgrows_the_disk_is_counted_and_leaves_room_for_checkpoints(filler, caplog):
    fill(filler)
    os.truncate(filler, filler.stat().st_size - 1_300_000)

    def story():
        yield from rows_until(lambda row: row["checkpoint_failures"])
        held = len(stored_rows("disk/run"))
        for _ in range(3):
            row = yield from next_save("disk/run")
        assert row["replay_size"] > len(stored_rows("disk/run")) >= held > 0
        filler.unlink()

    run = train_through(story(), **DDPG, run_dir="disk/run")
    assert "Could not write disk/run/replay/block-" in caplog.text
    assert holds_its_whole_replay(run.dir, rows(run.dir)[-1])


def until_the_disk_is_full(filler, stored):
    yield from rows_until(lambda row: row["mean_return"] and row["updates"])
    yield from next_save("disk/run")
    step = failures = since = -1
    while failures < since + 2:  # a checkpoint that was under way frees the room of an older one
        fill(filler)
        failures = (yield)["checkpoint_failures"]
        if step != (step := saved_step("disk/run")):
            since = failures
    stored.extend([saved_step("disk/run"), len(stored_rows("disk/run"))])


def test_the_last_save_waits_for_room(filler, when_waiting):
    when_waiting(filler.unlink)
    run = train_through(until_the_disk_is_full(filler, []), **DDPG, run_dir="disk/run")
    assert not filler.exists()
    assert saved_step(run.dir) == summary(run.dir)["env_steps"] == rows(run.dir)[-1]["env_steps"]
    assert holds_its_whole_replay(run.dir, rows(run.dir)[-1])


@pytest.mark.slow
def test_a_run_that_ends_or_starts_on_a_disk_that_stays_full_fails_and_keeps_what_it_had(filler):
    stored, keys = [], DDPG | {"run_dir": "disk/run", "stall_seconds": 4}
    message = "cannot go on: .*No space left on device: 'disk/run/checkpoints/step-"
    with pytest.raises(distrl.RunError, match=message):
        train_through(until_the_disk_is_full(filler, stored), **keys)
    fill(filler)
    with pytest.raises(distrl.RunError, match=message):
        distrl.train(**keys, steps=10**6)
    directory = RunDirectory("disk/run")
    assert [directory.latest().progress.env_steps, len(stored_rows("disk/run"))] == stored
    assert stored[1] > 200 and directory.best() and "config.yaml" in names()


@pytest.mark.slow
def test_several_learners_keep_their_replay_on_a_full_disk_and_follow_their_directory(filler, commands):
    port = free_port()
    keys = ("-m", "distrl", "train", "env=Pendulum-v1", "algorithm=ddpg", "network.hidden=[8]", "actors=2")
    keys += ("compile=traced", "learner_threads=1", "eval_every=null", "checkpoint_seconds=0.1", "steps=1e9")
    keys += ("ddpg={warmup_steps: 200, updates_per_step: 0.02}", "run_dir=disk/run", f"metrics_port={port}")
    ranks = start_ranks(commands, keys, keys)
    wait_until(lambda: saved_step("disk/run") > 1000)
    held = len(stored_rows("disk/run"))
    wait_until(lambda: fill(filler) or scrape(port)["distrl_checkpoint_failures_total"] > 2)
    assert len(stored_rows("disk/run")) >= held > 1000
    filler.unlink()
    moved = Path("disk/run").rename("disk/moved").resolve()
    ranks[1].terminate()
    first, _ = (rank.ends_with(143) for rank in ranks)
    assert f"Stopped and saved at step {saved_step(moved):,} in {moved}" in first.err
    assert len(stored_rows(moved)) == rows(moved)[-1]["replay_size"]
    assert os.listdir("disk") == ["moved"]


class Ring:
    """A replay on the small disk, of steps that are never learned from."""

    def __init__(self, size):
        keys = (
            f"ddpg={{replay_size: {size}, prioritized: true, warmup_steps: 100, updates_per_step: 1.0e-9}}",
        )
        keys += ("env=Pendulum-v1", "algorithm=ddpg", "network.hidden=[2]", "envs_per_actor=2")
        self.model, self._rollout = model_and_collector(*keys, "env_args.max_episode_steps=7")
        self._directory, self._steps = RunDirectory("disk"), set()
        self._saver = Saver(self._directory, 0.0, self.model.snapshot, [self.model.replay_store])

    def turn(self, share):
        buffer = self.model._learning._buffer
        end = buffer.head + share * buffer.capacity
        while buffer.head < end:
            self.model.update(self._rollout.collect())
            self._steps |= self._links(self.model)

    def save(self):
        """Returns how many steps a resumed run can draw."""
        self._saver.save()
        model, directory = self.model, RunDirectory("disk")
        self.resumed = TrainState(
            model._config, model.spaces, Hardware("cpu", "eager"), directory.latest(), directory.replay.read
        )
        learning = self.resumed._learning
        learning._restore_priorities()
        assert self._links(self.resumed) <= self._steps
        return len(learning._sampler.draw(range(1), 30_000).unique())

    def close(self):
        self._saver.close()

    def _links(self, model):
        """Each pair of observations that follow each other, by either link."""
        buffer, pairs = model._learning._buffer, set()
        rows = torch.arange(buffer.tail, buffer.head)
        steps, previous = rows[buffer.read_kinds(rows) == STEP], buffer.read("previous", rows)
        follows = (buffer.read_kinds(previous) != LOST) & (buffer.read_kinds(rows) != LOST)
        for ends in ((steps, buffer.read("next", steps)), (previous[follows], rows[follows])):
            pairs |= set(map(bytes, torch.cat([buffer.read("obs", one) for one in ends], 1).numpy()))
        return pairs


@pytest.mark.parametrize("size", [1000, 150], ids=["many-blocks", "less-than-a-block"])
def test_the_replay_that_a_resumed_run_has_does_not_shrink_for_lack_of_room(filler, size):
    def leave_room(size):
        fill(filler)
        os.truncate(filler, filler.stat().st_size - size)

    with closing(Ring(size)) as ring:
        ring.turn(1.5)
        least = 0.9 * ring.save()  # the share of rows that are steps varies
        assert least > 0.6 * size
        for room in [900_000] * 5 + [1_100_000, 1_110_000, 1_120_000, 900_000]:
            leave_room(room)
            ring.turn(0.4)
            assert ring.save() > least
        filler.unlink()
        ring.save()
        buffer = ring.model._learning._buffer
        assert stored_rows("disk")[-size:].tolist() == list(range(buffer.tail, buffer.head))
        assert len(list(Path("disk/replay").iterdir())) == len(ring.model.replay_store.numbers())
