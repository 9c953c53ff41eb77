"""Whatever a dataset's files hold, reading them gives episodes or an error that names the dataset."""

import csv
import functools
import gzip
import io
import json
import random
import shutil
import warnings
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from capped import run_capped
from minari.data_collector import EpisodeBuffer
from mutations import (
    ODD_ARRAYS,
    ODD_VALUES,
    ROUNDS,
    mangled_safetensors,
    outcome,
    with_odd_array,
    with_odd_bytes,
    with_odd_value,
)

from distrl.datasets.chunks import ChunkSpec, Origin, fingerprints
from distrl.datasets.frames import MAGIC, find_frames, framed
from distrl.datasets.opening import open_dataset
from distrl.datasets.recording import RecordingWriter
from distrl.ope.validation import conform_to_spaces

FIXTURES, PATH = Path(__file__).parents[1] / "fixtures", Path("logs")
STEPS = [
    {"episode_id": t // 3, "step": t % 3, "obs": [t / 2, 1], "next_obs": [(t + 1) / 2, 1], "action": t % 2}
    | {"reward": t / 4, "terminated": t % 3 == 2, "action_prob": 0.5, "action_mask": [1, 1], "note": f"n{t}"}
    for t in range(6)
]
ODD_CELLS = [
    *ODD_VALUES,
    *(
        "[" * 5000,
        "{'a': " * 3000,
        "(" + ",11" * 40,
        "1" + "%" * 5000,
        "9" * 5000,
        "1e999",
        "1,234",
        '"',
        "\0",
    ),
    *("{'a': 1, " + "x" * 20_000 + ": 1}", "{'a': [1" + ", " * 40_000 + "1]}", "1" + ",234" * 5000, "-" * 9),
]


def read(path):
    """As far as `ope` goes before it needs a policy."""
    episodes = open_dataset(str(path), {}, False, lambda share: None)
    assert episodes.lengths.min() > 0 and episodes.lengths.sum() == episodes.steps
    assert episodes.action.ndim == 2 and episodes.reward.ndim == 1
    assert {len(one) for one in (episodes.action, *episodes.obs.values())} == {episodes.steps}
    return conform_to_spaces(episodes, episodes.spaces) if episodes.spaces else episodes


def read_a_damaged_recording(seed):
    rng, source = random.Random(seed), FIXTURES / f"episodes-format-{1 + seed % 2}.distrl"
    with source.open("rb") as file:
        frames = [frame.read(file) for frame in list(find_frames(file))]
    header, at, way = json.loads(frames[0]), rng.randrange(1, len(frames)), rng.randrange(5)
    if way == 0:
        frames[0] = json.dumps(with_odd_value(rng, header)).encode()
    elif way == 1:
        frames[at] = safetensors.numpy.save(with_odd_array(rng, safetensors.numpy.load(frames[at])))
    elif way == 2:
        frames[at] = mangled_safetensors(rng, frames[at])
    elif way == 3:
        frames = rng.choices([*frames, b"", b'{"format": ' + b"[" * 100_000], k=rng.randrange(1, 6))
    whole = MAGIC + b"".join(map(framed, frames))
    PATH.write_bytes(with_odd_bytes(rng, whole) if way == 4 else whole)
    if (episodes := outcome(read, PATH)) and way == 4:  # without a right checksum, no step may be wrong
        assert set(episodes.reward) <= set(read(source).reward)

    def add_to(path):
        origin = Origin.model_validate(header.get("origin", {"env": "", "env_args": {}, "code_digest": ""}))
        with closing(RecordingWriter(path, ChunkSpec.model_validate(header), origin)) as writer:
            list(fingerprints(writer.chunks()))

    outcome(add_to, PATH)
    return bool(episodes)


def as_csv(steps):
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([STEPS[0], *(step.values() if isinstance(step, dict) else [step] for step in steps)])
    return text.getvalue().encode(errors="replace")


def as_json(steps):
    return "".join(f"{json.dumps(step)}\n" for step in steps).encode()


def as_parquet(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


def with_odd_column(rng, table):
    rows, at = len(table), rng.randrange(table.num_columns)
    values = [None, -1, 2**62, float("nan"), "x", "1", b"\xff", [], [[0.5]], [None], {"a": 1}, {"a": [1, 2]}]
    kinds = [pa.timestamp("s"), pa.date32(), pa.duration("s"), pa.time64("us"), pa.float16(), pa.uint64()]
    columns = [
        *(pa.array([one] * rows) for one in values),
        *(pa.array([2**31 - 1] * rows, kind) for kind in kinds[:4]),
        *(pa.array(np.ones(rows, kind.to_pandas_dtype())) for kind in kinds[4:]),
        pa.array([2**50] * rows, kinds[0]),
        pa.array(["1"] * rows).dictionary_encode(),
        pa.array([[("a", 1)]] * rows, pa.map_(pa.string(), pa.int8())),
        pa.array([[1] * row for row in range(rows)]),
    ]
    return table.set_column(
        at, rng.choice([table.field(at).name] * 3 + table.schema.names[:1]), rng.choice(columns)
    )


def read_a_damaged_table(seed):
    rng, write = random.Random(seed), [as_csv, as_json, as_parquet][seed % 3]
    is_forged = rng.random() < 0.5
    if write is as_parquet:
        table = pa.Table.from_pylist(STEPS)
        options = {"compression": rng.choice(["none", "snappy", "zstd"]), "store_schema": rng.random() < 0.5}
        whole = as_parquet(with_odd_column(rng, table) if is_forged else table, **options)
    else:
        whole = write(with_odd_value(rng, STEPS, ODD_CELLS) if is_forged else STEPS)
        whole = gzip.compress(whole, mtime=0) if rng.random() < 0.2 else whole
    for _ in range(0 if is_forged else rng.choice([1, 1, 3])):
        whole = with_odd_bytes(rng, whole or b"?")
    PATH.write_bytes(whole)
    return bool(outcome(read, PATH))


@functools.cache
def minari_dataset(data_format):
    spaces = {
        "observation_space": gym.spaces.Dict(
            place=gym.spaces.Box(-1, 1, (2,)), picture=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
        ),
        "action_space": gym.spaces.Discrete(2),
    }
    episode = EpisodeBuffer(
        observations={"place": np.zeros((4, 2), np.float32), "picture": np.zeros((4, 32, 32, 3), np.uint8)},
        actions=np.ones(3, int),
        rewards=np.arange(3.0),
        terminations=np.arange(3) == 2,
        truncations=np.zeros(3, bool),
        infos={"action_prob": np.full(4, 0.5)},
    )
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(Path("whole").absolute()))
        shutil.rmtree(f"whole/{data_format}-v0", ignore_errors=True)
        minari.create_dataset_from_buffers(f"{data_format}-v0", [episode], data_format=data_format, **spaces)
    return Path(f"whole/{data_format}-v0/data")


def forge_hdf5(rng, path):
    with h5py.File(path, "r+") as file:
        names = []
        file.visit(names.append)
        name, way = rng.choice(names), rng.randrange(5)
        array = file[name][()] if isinstance(file[name], h5py.Dataset) else np.ones(3)
        del file[name]
        if way == 0:  # it takes no room until it is read
            file.create_dataset(name, rng.choice([(2**27,), (3, 2**26), (2**40,)]), "f8", chunks=True)
        elif way == 1:
            file[name] = rng.choice(
                [h5py.SoftLink(f"/{name}"), h5py.Empty("f4"), "text", np.ones(3, "f4,i1")]
            )
        elif way > 2:
            file[name] = rng.choice(ODD_ARRAYS)(array if array.dtype != object else np.ones(4))


def read_a_damaged_minari_dataset(seed):
    rng, data_format = random.Random(seed), ["hdf5", "arrow", "parquet"][seed % 3]
    shutil.rmtree("damaged", ignore_errors=True)
    directory, way = Path(shutil.copytree(minari_dataset(data_format), "damaged")), rng.randrange(4)
    (path,), described = directory.rglob(f"*.{data_format}"), directory / "metadata.json"
    if way == 0:
        spaces = ("observation_space", "action_space")
        found = json.loads(described.read_text())
        found = {key: json.loads(found[key]) for key in spaces} | {
            key: found[key] for key in ("data_format", "total_episodes", "total_steps")
        }
        found = with_odd_value(rng, found)
        described.write_text(json.dumps(found | {key: json.dumps(found.get(key)) for key in spaces}))
    elif way == 1 and data_format == "hdf5":
        forge_hdf5(rng, path)
    elif way == 1 and data_format == "parquet":
        path.write_bytes(as_parquet(with_odd_column(rng, pq.ParquetFile(path).read(use_threads=False))))
    else:
        path.write_bytes(with_odd_bytes(rng, path.read_bytes()))
    return bool(outcome(read, directory))


def gzipped(*parts):
    """Each part is text and how often it is repeated."""
    return b"".join(gzip.compress(text.encode(), mtime=0) * count for text, count in parts)


def repeated(column, count):
    """A Parquet file of that many rows, with `column` as their observations."""
    return as_parquet(pa.table({"obs": column, "action": np.zeros(count), "reward": np.zeros(count)}))


def short_then_long(first, start, end):
    """Long rows with a wrong reward, which can only be seen once they are converted."""
    return gzipped((first, 1), (start + "x" * 2**22 + end, 1000))


HEADER, STEP, MIB = "obs,action,reward,note\n", '{"obs": 1, "action": 0, "reward": 0', 2**20
BOMBS = {
    "a row without end": lambda: gzipped((HEADER, 1), ("," * MIB, 2000)),
    "a row of many lines": lambda: gzipped((HEADER, 1), (f'"{"x" * 1000}\n",' * 1000, 2000)),
    "long rows after a short one": lambda: short_then_long(HEADER + "1,0,0,x\n", "1,0,?,", "\n"),
    "an object without end": lambda: gzipped((STEP + ', "note": "', 1), ("x" * MIB, 2000)),
    "long objects after a short one": lambda: short_then_long(STEP + "}\n", '{"note": "', '"}\n'),
    "a key for each row": lambda: "".join(f'{STEP}, "k{row}": 1}}\n' for row in range(20_000)).encode(),
    "commas that trail": lambda: ('{"note": [' + "[1,]," * 100_000 + "]}").encode(),
    "a number that is hard to match": lambda: f'{HEADER}1,0,"({",11" * 60}",x\n'.encode(),
    "a key that is hard to match": lambda: f"{HEADER}\"{{'a': 1, {'x' * 100_000}: 1}}\",0,0,x\n".encode(),
    "a run of equal values": lambda: repeated(
        pa.chunked_array([pa.array([np.zeros(2**20, np.int8)])] * 100), 100
    ),
    "one long text in every row": lambda: repeated(
        pa.DictionaryArray.from_arrays(np.zeros(5000, np.int32), ["0 " * MIB]), 5000
    ),
}


def is_refused(bomb):
    PATH.write_bytes(BOMBS[bomb]())
    return outcome(read, PATH) is None


@pytest.mark.slow
def test_a_small_table_that_would_take_much_memory_or_time_is_refused_in_little():
    assert run_capped(is_refused, BOMBS) == [True] * len(BOMBS)


def read_a_damaged(case):
    kind, seed = case
    return globals()[f"read_a_damaged_{kind}"](seed)


@pytest.mark.slow
def test_a_damaged_dataset_is_read_or_refused_by_name_in_bounded_memory_and_time():
    cases = [(kind, seed) for kind in ("recording", "table", "minari_dataset") for seed in range(5 * ROUNDS)]
    cases += [
        ("recording", 681),
        ("recording", 1143),
        ("recording", 1917),
        ("minari_dataset", 3857),
    ]  # once broke
    outcomes = run_capped(read_a_damaged, cases)
    assert len({(kind, is_read) for (kind, _), is_read in zip(cases, outcomes, strict=True)}) == 6
