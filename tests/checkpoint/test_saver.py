import errno
import threading
from contextlib import closing

import numpy as np
import pytest
from builders import resolve
from commands import PATIENCE, wait_until

from distrl.checkpoint import blocks, saver
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import Progress


class Replay:
    def __init__(self):
        self.unsaved, self.copied = {0, 1, 2}, []

    def numbers(self):
        return range(3)

    def block(self, number):
        self.copied.append((number, threading.current_thread()))
        return {"row": np.array([number])}


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.setattr(saver, "_COPIED_BYTES", 1)
    config, spaces = resolve("env=CartPole-v1", "network.hidden=[2]")
    progress, directory, replay = Progress(env_steps=1), RunDirectory("."), Replay()

    def snapshot():
        return Checkpoint(config, spaces, progress.model_copy(), {"w": np.zeros(100)}, {}, {})

    with closing(saver.Saver(directory, 0.0, snapshot, [replay])) as own:
        own.note_update(progress, None)
        yield own, progress, directory, replay


def is_saved(own):
    own.save_if_due()
    return own.metric_values()["checkpoint_age_seconds"] == 0


def test_a_slow_disk_holds_up_neither_training_nor_more_than_one_copy(parts, monkeypatch):
    own, progress, directory, replay = parts
    disk, write = threading.Event(), blocks.write_arrays
    monkeypatch.setattr(blocks, "write_arrays", lambda *given: disk.wait(PATIENCE) and write(*given))
    for _ in range(5):
        assert not is_saved(own)
        progress.env_steps += 1
    assert replay.copied == [(0, threading.current_thread())]
    disk.set()
    wait_until(lambda: is_saved(own))
    assert directory.latest().progress.env_steps == 1
    assert [block["row"].item() for block in directory.replay.read(range(3))] == [0, 1, 2]


def test_a_failed_write_is_counted_and_the_last_save_makes_up_for_it(parts, monkeypatch):
    own, progress, directory, replay = parts

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as broken:
        broken.setattr(blocks, "write_arrays", fail)
        broken.setattr(Checkpoint, "write", fail)
        wait_until(lambda: is_saved(own) or own.metric_values()["checkpoint_failures"])
        assert own.metric_values()["checkpoint_age_seconds"] > 0
        with pytest.raises(OSError, match="Input/output"):
            own.save()
    assert replay.unsaved == {0, 1, 2}
    progress.env_steps = 9
    own.save()
    assert (directory.latest().progress.env_steps, replay.unsaved) == (9, set())
