"""Runs whose files are interfered with while they train."""

import contextlib
from pathlib import Path

import numpy as np
import safetensors.numpy

import distrl

SMALL = {"network": {"hidden": [8]}, "compile": "traced", "learner_threads": 1, "actors": 1}
DDPG = SMALL | {"env": "Pendulum-v1", "algorithm": "ddpg", "eval_every": None}
DDPG["ddpg"] = {"warmup_steps": 200, "updates_per_step": 0.02, "batch_size": 8}


def train_through(story, **keys):
    """`story` is a generator that gets each row of metrics. The run stops when it ends."""
    next(story)

    def callback(row):
        try:
            story.send(row)
        except StopIteration:
            return True
        return False

    return distrl.train(**{"steps": 10**6, "checkpoint_seconds": 0.05, **keys}, callback=callback)


def rows_until(condition):
    """For `yield from` in a story. Returns the row at which the condition held."""
    while not condition(row := (yield)):
        pass
    return row


def saved_step(run_dir):
    return max((int(path.stem[5:]) for path in Path(run_dir).glob("checkpoints/step-*")), default=-1)


def next_save(run_dir):
    steps = (yield)["env_steps"]
    return (yield from rows_until(lambda _: saved_step(run_dir) > steps))


def stored_rows(run_dir):
    """The numbers of the replay's rows that are on the disk, one rank's after another's."""
    blocks = sorted(Path(run_dir).glob("replay/[!.]*"))
    return np.concatenate([[], *(safetensors.numpy.load(path.read_bytes())["row"] for path in blocks)])


def holds_its_whole_replay(run_dir, row):
    return stored_rows(run_dir).tolist() == list(range(int(row["replay_size"])))


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def fill(ballast):
    with Path(ballast).open("ab", buffering=0) as file, contextlib.suppress(OSError):
        while file.write(bytes(1 << 16)):
            pass
