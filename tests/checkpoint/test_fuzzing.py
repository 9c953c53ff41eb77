"""Whatever a file holds, reading it gives what was written or an error that names it."""

import copy
import json
import os
import random
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from distrl import InputError, load_policy
from distrl.checkpoint.array_file import read_arrays, write_arrays
from distrl.checkpoint.blocks import BlockFiles
from distrl.checkpoint.file import Checkpoint, DamagedCheckpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROUNDS = int(os.environ.get("DISTRL_FUZZ_ROUNDS", 60))
RUNS = ["run-format-1", "run-format-2", "run-format-3", "run-format-4"]
ODD_VALUES = [
    *(None, True, 0, 1, -1, 3, 2**31, 2**63, 10**30, 10**400, 0.5, 1e308, float("nan"), float("inf")),
    *("", "0", "F64", "BF16", "F8_E4M3", "C64", "object", "\x1b[2J\n" * 500),
    *([], [[]], [0], [-1], [2**20, 2**20], [16384] * 32, [1] * 100, {}, {"": {}}),
]
ODD_ARRAYS = [
    lambda array: array.ravel()[:-1],
    lambda array: array[None],
    lambda array: array.T,
    lambda array: np.zeros(()),
    lambda array: np.zeros((0, 2**40)),
    lambda array: np.full(array.shape, np.nan),
    lambda array: np.full(array.shape, -(2**62)),
    *(lambda array, dtype=dtype: np.ones(array.shape, dtype) for dtype in "?BHefd"),
]


def stored(run, folder="checkpoints"):
    return max((FIXTURES / run / folder).iterdir())


def with_odd_value(rng, tree):
    """One entry at any depth is replaced or removed."""
    tree = node = copy.deepcopy(tree)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85):
            break
        node = node[key]
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)
    return tree


def with_odd_array(rng, arrays):
    name, rest = rng.choice(sorted(arrays)), dict(arrays)
    array = rest.pop(name)
    return rest if rng.random() < 0.2 else rest | {name: np.array(rng.choice(ODD_ARRAYS)(array), order="C")}


def framed(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def mangled(rng, whole):
    """With no care for the checksum."""
    end, way = 8 + struct.unpack("<Q", whole[:8])[0], rng.randrange(4)
    place = rng.randrange(rng.choice([8, end, len(whole)]))
    if way == 0:
        return whole[:place]
    if way == 1:
        return whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :]
    if way == 2:
        return whole[:place] + rng.randbytes(rng.randrange(16)) + whole[place + rng.randrange(16) :]
    return framed(with_odd_value(rng, json.loads(whole[8:end])), whole[end:])


def forge(rng, source, path):
    """A wrong checkpoint with a right checksum."""
    arrays, text, _ = read_arrays(source, "checkpoint", 99)
    if rng.random() < 0.4:
        write_arrays(path, 1, with_odd_array(rng, arrays), text)
    else:
        write_arrays(path, 1, arrays, json.dumps(with_odd_value(rng, json.loads(text))))


def outcome(read, path):
    try:
        return read(path)
    except InputError as error:
        assert str(path) in str(error)
        assert len(str(error)) < 3000 and "\x1b" not in str(error)
        return None


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("run", RUNS)
def test_a_mangled_checkpoint_is_refused_by_name_or_read_right(run, tmp_path):
    rng, path, truth = random.Random(run), tmp_path / "file", Checkpoint.read(stored(run))
    for _ in range(ROUNDS):
        path.write_bytes(mangled(rng, stored(run).read_bytes()))
        if read := outcome(Checkpoint.read, path):
            np.testing.assert_equal(vars(read) | {"path": None}, vars(truth) | {"path": None})


@pytest.mark.parametrize("run", RUNS)
def test_a_forged_checkpoint_is_refused_by_name_or_can_be_written_again(run, tmp_path):
    rng, path, refused = random.Random(run), tmp_path / "file", 0
    for _ in range(ROUNDS):
        forge(rng, stored(run), path)
        if read := outcome(Checkpoint.read, path):
            json.dumps([read.progress.model_dump(), read.progress.mean_return], allow_nan=False)
            read.write(tmp_path / "again")
        refused += read is None
    assert 0 < refused < ROUNDS


def test_a_policy_with_a_weight_missing_is_refused_by_name(tmp_path):
    arrays, text, _ = read_arrays(stored("run-format-1"), "checkpoint", 1)
    del arrays[next(name for name in arrays if name.startswith("policy/") and "bias" in name)]
    (tmp_path / "checkpoints").mkdir()
    write_arrays(tmp_path / "checkpoints/step-1.safetensors", 1, arrays, text)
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
        (("spaces", "observation", 0, "shape"), [2**20, 2**20], "too few weights"),
        (("spaces", "action", "dtype"), "object", "spaces"),
        (("spaces", "action", "low"), [], "spaces"),
        (("config", "network", "hidden"), [16384] * 32, "too few weights"),
    ],
)
def test_an_absurd_description_is_refused_before_anything_is_built(place, value, reason, tmp_path):
    arrays, text, _ = read_arrays(stored("run-format-1"), "checkpoint", 1)
    run = node = json.loads(text)
    for key in place[:-1]:
        node = node[key]
    node[place[-1]] = value
    write_arrays(tmp_path / "file", 1, arrays, json.dumps(run))
    with pytest.raises(DamagedCheckpoint, match=reason):
        Checkpoint.read(tmp_path / "file")


def described_by(text):
    return framed({"__metadata__": {"format": "1", "run": text, "crc32": f"{zlib.crc32(text.encode()):08x}"}})


def holding(dtype, count, size):
    entry = {"dtype": dtype, "shape": [count], "data_offsets": [0, size]}
    return framed({"__metadata__": {"format": "1"}, "policy/x": entry}, bytes(min(size, 8)))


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


@pytest.mark.parametrize("run", ["run-format-3", "run-format-4"])
def test_a_wrong_replay_block_is_left_out_by_name(run, tmp_path, caplog):
    rng, source = random.Random(run), stored(run, "replay")
    path, truth = Path(shutil.copy(source, tmp_path)), safetensors.numpy.load_file(source)
    left_out = 0
    for _ in range(ROUNDS):
        if is_forged := rng.random() < 0.5:
            write_arrays(path, 1, with_odd_array(rng, truth))
        else:
            path.write_bytes(mangled(rng, source.read_bytes()))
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
