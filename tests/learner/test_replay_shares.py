"""Rank 0 saves two shares of a replay. Rank 1 answers it in the same process, until it is lost."""

import errno
import math
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from builders import random_fragment, resolve

from distrl.checkpoint import blocks as block_files
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint, share_states
from distrl.checkpoint.progress import Progress
from distrl.checkpoint.saver import Saver
from distrl.core.ranks import RankLost, Ranks
from distrl.core.specs import ArraySpec
from distrl.learner.distributed.saving import ReplayShares
from distrl.replay import blocks
from distrl.replay.buffer import HOST, ReplayBuffer


class Share:
    """As much of a `TrainState` as a save uses."""

    def __init__(self):
        columns = {"obs": ArraySpec((4,), "float32")}, {"reward": ArraySpec((), "float32")}
        self.buffer, self._rng = ReplayBuffer(100, *columns, HOST), np.random.default_rng(0)
        self.replay_store = blocks.ReplayBlocks(self.buffer)
        self.replay_stores = [self.replay_store]

    def overwrite(self):
        for _ in range(10):
            self.replay_store.mark_changed(self.buffer.add(random_fragment(self._rng, 8, 2)))

    def snapshot(self):
        counts = np.array([self.buffer.tail, self.buffer.head, self.buffer.steps, 0])
        return SimpleNamespace(learning={"counts": counts, "shares": np.zeros(3)})


class RankZero(Ranks):
    size, answers_left = 2, math.inf

    def __init__(self, other):
        second = Ranks()
        second.rank, second.size = 1, 2
        self._other = ReplayShares(second, other)

    def gather_ints(self, *numbers):
        self._request = numbers

    def exchange(self, sent):
        if not self.answers_left:
            raise RankLost("gone")
        self.answers_left -= 1
        answer = self._other._answer(*self._request)
        return {1: answer[0]} if answer else {}


@pytest.fixture
def run(monkeypatch):
    """Two full shares, in a directory that has the replay of a single rank."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 400)
    config, spaces = resolve("env=CartPole-v1", "network.hidden=[2]")
    own, other, directory = Share(), Share(), RunDirectory(".")
    own.overwrite()
    other.overwrite()
    directory.replay.write({0: own.replay_store.block(own.replay_store.numbers()[1])})
    shares = ReplayShares(ranks := RankZero(other), own)

    def snapshot():
        learning = own.snapshot().learning
        return shares.completed(Checkpoint(config, spaces, Progress(), {"w": np.zeros(100)}, {}, learning))

    def save():
        with shares.serving():
            saver.save()

    with closing(Saver(directory, 0.0, snapshot, shares.stores)) as saver:
        yield SimpleNamespace(save=save, saver=saver, ranks=ranks, other=other, directory=directory)


def restored_rows(directory):
    """Of rank 1."""
    share, counts = Share(), share_states(directory.latest().learning)[1]["counts"]
    share.buffer.first, share.buffer.head, *_ = counts.tolist()
    share.replay_store.restore(directory.replay_shares(2)[1].read(share.replay_store.numbers()))
    return share.buffer.size


def test_a_rank_that_is_lost_in_the_first_save_leaves_the_old_division_as_it_was(run):
    run.ranks.answers_left = 2
    with pytest.raises(RankLost):
        run.save()
    assert Path("replay/block-0000000000.safetensors").exists()
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize("answers", [0, 1, 4])
def test_the_stored_blocks_of_a_rank_that_is_lost_in_a_save_stand_in_for_its_new_ones(run, answers):
    run.save()
    run.other.overwrite()
    run.ranks.answers_left = answers
    with pytest.raises(RankLost):
        run.save()
    run.saver.save()  # the last one, without the other ranks
    assert restored_rows(run.directory) >= 90


def test_a_new_division_that_has_no_room_beside_the_old_is_written_as_soon_as_that_is_deleted(
    run, monkeypatch
):
    def require_space(directory, size):
        if any(directory.glob("block-*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(block_files, "_require_space", require_space)
    run.save()
    assert restored_rows(run.directory) == 100
