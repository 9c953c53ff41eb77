"""Whatever a file holds, reading it gives what was written or an error that names it."""

import functools
import json
import os
import random
import re
import shutil
import struct
import zlib
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from capped import run_capped
from mutations import (
    ODD_VALUES,
    ROUNDS,
    mangled_safetensors,
    outcome,
    safetensors_of,
    with_odd_array,
    with_odd_value,
)

from distrl import InputError, load_policy
from distrl.actor.rollout import Rollout
from distrl.agent.resolution import Request
from distrl.checkpoint.blocks import BlockFiles
from distrl.checkpoint.file import Checkpoint, DamagedCheckpoint, read_arrays, write_arrays
from distrl.config.sources import gather
from distrl.core.interfaces import Hardware
from distrl.envs.source import EnvSource
from distrl.learner.resuming import resumed
from distrl.learner.state import Diverged, TrainState
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUNS = [f"run-format-{name}" for name in ("4-ppo", "4-images", "4-sac", "4", "5")]
ODD_KEYS = [
    *ODD_VALUES,
    *("board", "resnet", "sac", "-1024:0", [{"resize": {"size": 4096}}], [{"rnd": {"hidden": 16384}}]),
]


def stored(run, folder="checkpoints"):
    return max((FIXTURES / run / folder).iterdir())


def forge(rng, source, path):
    """A wrong file with a right checksum."""
    arrays, text, version = read_arrays(source, "checkpoint", 99)
    if not text or rng.random() < 0.4:
        write_arrays(path, version, with_odd_array(rng, arrays), text)
        return
    run = json.loads(text)
    for _ in range(rng.choice([1, 1, 2])):
        run = with_odd_value(rng, run, ODD_KEYS)
    write_arrays(path, version, arrays, json.dumps(run))


@functools.cache
def surroundings(run):
    """What resuming the run asks for, a fragment to train on, and a first observation with its info."""
    request = Request(gather(FIXTURES / run / "config.yaml", {"run_dir": "run", "steps": 10**7}))
    config, spaces, checkpoint = resumed(request, Checkpoint.read(stored(run)))
    state = TrainState(config, spaces, Hardware("cpu", "eager"), checkpoint)
    rollout = Rollout(config, spaces, 0, Stopwatch(*ACTOR_PHASES))
    rollout.load(state.parameters)
    return request, rollout.collect(), EnvSource(config.env, config.env_args).single().reset(seed=0)


def use(run, path):
    """Acts with the policy, and takes the run up for one update. Returns which of those were not refused."""
    request, fragment, start = surroundings(run)

    def resume(path):
        config, spaces, checkpoint = resumed(request, Checkpoint.read(max(path.glob("checkpoints/*"))))
        blocks = BlockFiles(path / "replay").read
        state = TrainState(config, spaces, Hardware("cpu", "eager"), checkpoint, blocks)
        with closing(state), suppress(Diverged):  # finite weights may still be too large
            state.update(state.prepare(fragment))
            state.snapshot()
        return True

    if policy := outcome(load_policy, path):
        with suppress(InputError):  # its spaces may no longer be those of the environment
            policy.act(*start)
    return bool(policy), bool(outcome(resume, path))


def use_a_corrupt_run(seed):
    rng, run, directory = random.Random(seed), RUNS[seed % len(RUNS)], Path("run")
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(FIXTURES / run, directory, ignore=shutil.ignore_patterns("*512*", "best*"))
    source = stored(
        run, "replay" if (directory / "replay").exists() and rng.random() < 0.3 else "checkpoints"
    )
    path = directory / source.relative_to(FIXTURES / run)
    if rng.random() < 0.75:
        forge(rng, source, path)
    else:
        path.write_bytes(mangled_safetensors(rng, source.read_bytes()))
    if source == stored(run) and (read := outcome(Checkpoint.read, path)):
        json.dumps([read.progress.model_dump(), read.progress.mean_return], allow_nan=False)
        read.write(Path("again"))
    return use(run, directory)


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("run", RUNS)
def test_a_corrupt_checkpoint_is_refused_by_name_or_read_right(run, tmp_path):
    rng, path, truth = random.Random(run), tmp_path / "file", Checkpoint.read(stored(run))
    for _ in range(ROUNDS):
        path.write_bytes(mangled_safetensors(rng, stored(run).read_bytes()))
        if read := outcome(Checkpoint.read, path):
            np.testing.assert_equal(vars(read) | {"path": None}, vars(truth) | {"path": None})


@pytest.mark.slow
def test_a_corrupt_run_is_refused_by_name_or_acts_and_resumes_in_bounded_memory_and_time():
    once_broke = [31, 118, 181, 225, 735, 1195, 1546, 2028, 2286, 2390, 4707, 5498]
    outcomes = run_capped(use_a_corrupt_run, [*once_broke, *range(2 * ROUNDS)], cpu_seconds=60)
    assert {(True, True), (True, False), (False, False)} <= set(map(tuple, outcomes))


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("change", ["missing", "one value"])
def test_a_policy_with_a_weight_missing_or_of_another_shape_is_refused_by_name(run, change, tmp_path):
    arrays, text, version = read_arrays(stored(run), "checkpoint", 99)
    (tmp_path / "checkpoints").mkdir()
    for name in (name for name in arrays if re.match(r"policy/(policy|distribution)\.", name)):
        others = {key: one for key, one in arrays.items() if key != name}
        wrong = {} if change == "missing" else {name: np.ones((1, 1, 1), np.float32)}
        write_arrays(tmp_path / "checkpoints/step-1.safetensors", version, others | wrong, text)
        with pytest.raises(InputError, match=r"step-1\.safetensors is damaged"):
            load_policy(tmp_path)


@pytest.mark.parametrize(
    ("place", "value", "reason"),
    [
        (("progress", "env_steps"), -1, "progress.env_steps"),
        (("progress", "recent_returns"), [float("nan")], "progress.recent_returns"),
        (("progress", "mean_return"), float("inf"), "progress.mean_return"),
        (("progress", "updates"), "many", "progress.updates"),
        (("spaces", "observation"), [], "spaces"),
        (("spaces", "observation", 0, "shape"), [2**20, 2**20], "spaces have over"),
        (("spaces", "observation", 0, "shape"), [2**12, 2**12], "too few weights"),
        (("spaces", "action", "dtype"), "object", "spaces"),
        (("spaces", "action", "low"), [], "spaces"),
        (("config", "network", "hidden"), [16384] * 32, "too few weights"),
    ],
)
def test_an_absurd_description_is_refused_before_anything_is_built(place, value, reason, tmp_path):
    arrays, text, _ = read_arrays(stored("run-format-4-ppo"), "checkpoint", 4)
    run = node = json.loads(text)
    for key in place[:-1]:
        node = node[key]
    node[place[-1]] = value
    write_arrays(tmp_path / "file", 4, arrays, json.dumps(run))
    with pytest.raises(DamagedCheckpoint, match=reason):
        Checkpoint.read(tmp_path / "file")


def load_with(change):
    arrays, text, version = read_arrays(stored("run-format-4-images"), "checkpoint", 99)
    run = json.loads(text)
    run["config"]["connectors"] = change.get("connectors", [])
    run["spaces"]["observation"][2]["shape"] = change["shape"]
    Path("run/checkpoints").mkdir(parents=True, exist_ok=True)
    write_arrays(Path("run/checkpoints/step-1.safetensors"), version, arrays, json.dumps(run))
    return outcome(load_policy, Path("run")) is None


def test_a_description_that_asks_for_a_huge_network_or_connector_is_refused_in_little_memory():
    resize = [{"resize": {"size": 4096}}]
    changes = [
        {"shape": [4096, 4096, 3]},
        {"shape": [2**25]},
        {"shape": [40, 500_000, 3], "connectors": resize},
    ]
    assert run_capped(load_with, changes, megabytes=300) == [True] * 3


def described_by(text):
    return safetensors_of(
        {"__metadata__": {"format": "5", "run": text, "crc32": f"{zlib.crc32(text.encode()):08x}"}}
    )


def holding(dtype, count, size):
    entry = {"dtype": dtype, "shape": [count], "data_offsets": [0, size]}
    return safetensors_of({"__metadata__": {"format": "5"}, "policy/x": entry}, bytes(min(size, 8)))


FOREIGN = {
    "empty": b"",
    "no metadata": safetensors.numpy.save({"x": np.ones(2)}),
    "a header of an exabyte": struct.pack("<Q", 2**60) + b"{}",
    "an array of a terabyte": holding("U8", 2**40, 2**40),
    "bfloat16": holding("BF16", 1, 2),
    "float8": holding("F8_E4M3", 1, 1),
    "deep JSON": described_by("[" * 100_000),
    "a long number": described_by("9" * 100_000),
    "JSON of another kind": described_by("[1]"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_file_of_another_kind_is_called_damaged(name, tmp_path):
    (tmp_path / "file").write_bytes(FOREIGN[name])
    with pytest.raises(DamagedCheckpoint, match="file is damaged"):
        Checkpoint.read(tmp_path / "file")


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "file")
    with pytest.raises(DamagedCheckpoint, match="not a regular file"):
        Checkpoint.read(tmp_path / "file")


@pytest.mark.parametrize("run", ["run-format-4-sac", "run-format-4"])
def test_a_wrong_replay_block_is_left_out_by_name(run, tmp_path, caplog):
    rng, source = random.Random(run), stored(run, "replay")
    path, truth = Path(shutil.copy(source, tmp_path)), safetensors.numpy.load_file(source)
    left_out = 0
    for _ in range(ROUNDS):
        if is_forged := rng.random() < 0.5:
            write_arrays(path, 1, with_odd_array(rng, truth))
        else:
            path.write_bytes(mangled_safetensors(rng, source.read_bytes()))
        caplog.clear()
        blocks = outcome(lambda _: list(BlockFiles(tmp_path).read(range(1), truth)), path)
        if blocks == []:
            left_out += 1
            assert str(path) in caplog.text
        elif blocks and is_forged:
            for name, array in truth.items():
                assert (blocks[0][name].shape, blocks[0][name].dtype) == (array.shape, array.dtype)
                assert np.isfinite(blocks[0][name]).all()
        elif blocks:
            np.testing.assert_equal(blocks[0], truth)
    assert ROUNDS / 2 < left_out < ROUNDS
