import csv
import gzip
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distrl.core.errors import InputError
from distrl.datasets import guards
from distrl.datasets.table import parquet
from distrl.datasets.table.reader import read_table

EXAMPLES = Path(__file__).parents[2] / "examples" / "logs"
HEADER = "episode_id,step,obs,action,reward,terminated,truncated,action_prob\n"
ROWS = [
    "7,0,0.5,1,1.5,false,false,0.25\n",
    "7,1,-1.5,0,1234.5,true,false,0.75\n",
    "3,0,2.5,1,-2,false,true,0.5\n",
]
CLEAN = HEADER + "".join(ROWS)
STEP = {"episode_id": 0, "obs": [1, 2], "action": 1, "reward": 1, "terminated": False, "truncated": False}
END = STEP | {"terminated": True}


def set_text_batches(monkeypatch, characters):
    for module in ("csv", "json"):
        monkeypatch.setattr(f"distrl.datasets.table.{module}._BATCH_CHARACTERS", characters)


@pytest.fixture(params=["one batch", "many batches"])
def any_batches(request, monkeypatch):
    if request.param == "many batches":
        set_text_batches(monkeypatch, 0)
        monkeypatch.setattr(parquet, "_BATCH_VALUES", 1)


def read(content, name="log.csv", skip=False, advance=lambda share: None, **columns):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(Path(name), columns, skip, advance)


def refusal(content, name="log.csv", **options):
    with pytest.raises(InputError, match=re.escape(name)) as caught:
        read(content, name, **options)
    return str(caught.value)


def as_csv(records, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue()


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_parquet(records):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), out, row_group_size=7)
    return out.getvalue()


def contents(episodes):
    arrays = (episodes.lengths, episodes.is_cut, episodes.obs["obs"], episodes.action, episodes.reward)
    return [list(episodes.ids), *(array.tolist() for array in arrays), episodes.log_prob.tolist()]


def test_a_clean_table_gives_its_values_and_their_rows():
    episodes = read(CLEAN)
    assert contents(episodes) == [
        *([7, 3], [2, 1], [False, True], [[0.5], [-1.5], [2.5]], [[1], [0], [1]], [1.5, 1234.5, -2]),
        np.log([0.25, 0.75, 0.5]).tolist(),
    ]
    assert (episodes.obs["obs"].dtype, episodes.action.dtype) == (np.float32, np.float64)
    assert episodes.rows.tolist() == [2, 3, 4]


def test_the_two_examples_hold_the_same_episodes():
    first, second = (read((EXAMPLES / name).read_bytes()) for name in ("frozenlake.csv", "frozenlake.jsonl"))
    assert first.count == 12
    assert contents(first) == contents(second)


EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
EXPORTS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252 title": ("Journ\xe9e 1\n" + CLEAN).encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "accounting": CLEAN.replace("-1.5", "(1.5)").replace("-2", "\u22122").replace("0.25", "25%"),
    "full-width digits": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "translated flags": EUROPEAN.replace("true", "WAHR").replace("false", "FALSCH"),
    "title and blanks": "Reward by step, action log\n\n" + HEADER + ",,,\n  \n".join(ROWS) + ",,,,,,,\n",
    "header as words": HEADER.title().replace("_", " ").replace(",", " , ") + "".join(ROWS),
    "savetxt": "# " + CLEAN.replace(",", " ").replace("7 ", "7.000000e+00 "),
    "joined files": HEADER + ROWS[0] + ROWS[1] + HEADER + ROWS[2],
    "an id with a point": CLEAN.replace("7,1,", "7.0,1,"),
    "interleaved and reversed": HEADER + ROWS[1] + ROWS[2] + ROWS[0],
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in some rows": HEADER + "".join(ROWS).replace("5\n", "5,,\n", 2),
    "aligned with spaces": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "spaces before quotes": CLEAN.replace(",", ", ").replace("-1.5", '"[-1.5]"'),
    "a comment with a quote": HEADER + ROWS[0] + '# the 5" wheel\n' + ROWS[1] + ROWS[2],
    "a note with a quote": CLEAN.replace("\n", ',5" wheel\n'),
    "a note of several lines": HEADER[:-1] + ",note\n" + "".join(ROWS).replace("\n", ',"a\n\n# b"\n'),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_reads_as_the_clean_table(export, any_batches):
    assert contents(read(EXPORTS[export])) == contents(read(CLEAN))


def test_rows_of_units_and_totals_are_left_out_with_a_warning(caplog):
    table = HEADER + ",,m,,points,,,\n" + "".join(ROWS) + "Total,,,,1234,,,\n"
    assert contents(read(table)) == contents(read(CLEAN))
    assert re.findall(r"row \d", caplog.text) == ["row 2", "row 6"]


@pytest.mark.parametrize("seed", range(45))
def test_random_episodes_survive_any_format_and_dialect(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    set_text_batches(monkeypatch, pick(800, 1 << 20))
    monkeypatch.setattr(parquet, "_BATCH_VALUES", pick(50, 1 << 19))
    form = ("csv", "jsonl", "parquet")[seed % 3]
    lengths, width = rng.integers(1, 6, 6), pick(1, 3, 12)
    episode = np.arange(6).repeat(lengths)
    time = np.concatenate([np.arange(length) for length in lengths])
    obs = rng.integers(-9999, 9999, (len(time) + 1, width)) / 8
    action, reward = rng.normal(size=(len(time), 2)), rng.normal(size=len(time))
    probability, is_cut = rng.uniform(0.1, 2, len(time)), rng.random(6) < 0.5
    spell = pick(list, str, repr, None, None)
    flag, case, start = pick(bool, int, lambda x: str(x).upper()), pick(str.lower, str.title), pick(0, 1)
    has_step, has_commas = pick(True, False), form == "csv" and pick(True, False)

    def vector(name, values):
        if spell is None:
            return {f"{name}_{i}": values[i].item() for i in reversed(range(len(values)))}
        with np.printoptions(floatmode="unique", linewidth=40):
            return {name: values.tolist() if spell is list else spell(values)}

    records = []
    order = rng.permutation(len(time)) if has_step else np.argsort(time, kind="stable")
    for i in order:
        is_last, cut = time[i] == lengths[episode[i]] - 1, is_cut[episode[i]]
        record = {"episode_id": f"run {episode[i]}", "note": 'a "b", c;\nd', "reward": reward[i].item()}
        record |= vector("obs", obs[i]) | vector("next_obs", obs[i + 1]) | vector("action", action[i])
        record |= {"terminated": flag(bool(is_last and not cut)), "truncated": flag(bool(is_last and cut))}
        record |= {"action_prob": probability[i].item(), "step" if has_step else "n": int(time[i]) + start}
        if has_commas:
            record = {k: str(v).replace(".", ",") if isinstance(v, float) else v for k, v in record.items()}
        records.append({case(name): value for name, value in record.items()})
    separator = ";" if has_commas else pick(",", ";", "\t", "|")
    write = {"csv": lambda r: as_csv(r, delimiter=separator), "jsonl": as_lines, "parquet": as_parquet}[form]
    shares = []
    episodes = read(write(records), f"log.{form}", advance=shares.append)

    appearance = list(dict.fromkeys(episode[order]))
    steps = np.concatenate([np.flatnonzero(episode == one) for one in appearance])
    expected = (lengths[appearance], is_cut[appearance], obs[steps], action[steps], reward[steps])
    assert contents(episodes) == [
        [f"run {one}" for one in appearance],
        *(array.tolist() for array in (*expected, np.log(probability[steps]))),
    ]
    assert shares == sorted(shares) and shares[0] > 0 and shares[-1] == 1


@pytest.mark.parametrize(
    "cell",
    [
        "[[1, 2], [3, 4]]",
        "[[1. 2.]\n [3. 4.]]",
        "(1, 2, 3, 4)",
        "1 2 3 4",
        "1;2;3;4",
        "[True, 2, 3e0, 4]",
        "[np.True_, np.float32(2.0), np.int64(3), 4]",
        "(array([1., 2.], dtype=float32), tensor([3, 4]))",
        '{"b": [3, 4], "a": {"y": 2, "x": 1}}',
        "{'b': [3, 4], 'a': [True, 2]}",
        "{'b': array([3., 4.], dtype=float32), 'a': (np.int64(1), 2)}",
    ],
)
def test_a_cell_may_hold_a_list_or_a_dict_as_python_prints_it(cell):
    assert read(as_csv([END | {"obs": cell}])).obs["obs"].tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize("write", [as_lines, as_parquet])
def test_an_object_is_flattened_in_the_order_of_its_keys(write):
    records = [END | {"obs": {"speed": 3.0, "position": [[1.0], [2.0]]}, "action_mask": [True, False]}]
    episodes = read(write(records), "log")
    assert episodes.obs["obs"].tolist() == [[1, 2, 3]]
    assert episodes.mask.tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("// a log\n\n" + as_lines([STEP, END]) + "```", [3, 4]),
        (json.dumps([STEP, END]), [1, 2]),
        (json.dumps([STEP, END], indent=1), [2, 13]),
        (as_lines([STEP, END]).replace("}", ",}"), [1, 2]),
    ],
)
def test_json_may_be_an_array_or_carry_comments(content, rows):
    assert read(content, "log.json").rows.tolist() == rows


def test_json_longer_than_a_block_keeps_its_line_numbers():
    episodes = read(as_lines([STEP] * 2000 + [END]).replace("\n", "\n\n# next {\n"), "log.jsonl")
    assert episodes.rows.tolist() == list(range(1, 6002, 3))


def test_a_pair_without_brackets_is_not_a_decimal_comma_among_decimal_points():
    episodes = read(as_csv([END | {"obs": "3,4", "reward": 1.234, "action_prob": 0.5}]))
    assert (episodes.obs["obs"].tolist(), episodes.reward.tolist()) == ([[3, 4]], [1.234])


def test_columns_can_be_mapped_to_other_names():
    table = "env,ep,State_1,State_0,y,x,r,R,done\n0,0,2,1,4,3,5,9,1\n1,0,2,1,4,3,6,9,1\n"
    names = {"episode_id": "env,ep", "obs": "state", "action": "x, y", "reward": "r", "terminated": "done"}
    episodes = read(table, truncated="none", **names)
    assert (episodes.ids, episodes.reward.tolist(), episodes.log_prob) == (["0/0", "1/0"], [5, 6], None)
    assert (episodes.obs["obs"][0].tolist(), episodes.action[0].tolist()) == ([1, 2], [3, 4])


def test_a_mapping_of_an_unknown_name_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'reward'"):
        read(CLEAN, rewards="r")


def test_an_optional_column_that_was_mapped_must_exist():
    assert "no column 'p'" in refusal(CLEAN, action_prob="p")


def test_a_wholly_empty_probability_counts_as_absent(any_batches):
    assert read(as_csv([one | {"action_prob": ""} for one in (STEP, END)])).log_prob is None


def test_next_obs_may_be_rounded_and_empty_at_the_end(any_batches):
    records = [END | {"episode_id": 1, "next_obs": None}, STEP | {"next_obs": [1.00004, 2]}, END]
    assert read(as_lines(records), "log.jsonl").lengths.tolist() == [1, 2]


def test_unfinished_episodes_count_as_open_and_can_be_skipped(caplog):
    table = HEADER + "a,0,9,1,9,0,0,0.5\n" + "".join(ROWS) + "b,0,9,1,9,0,0,0.5\n"
    assert read(table).is_open.tolist() == [True, False, False, True] and read(table).is_cut[[0, 3]].all()
    episodes = read(table, skip=True)
    assert contents(episodes) == contents(read(CLEAN))
    assert episodes.rows.tolist() == [3, 4, 5]
    assert "episodes 'a', 'b'" in caplog.text
    assert "would leave nothing" in refusal(HEADER + ROWS[0], skip=True)


BAD_TABLES = [
    (CLEAN.replace("-1.5", "NaN"), "row 3: 'obs' is 'NaN'"),
    (CLEAN.replace("-1.5", "1e39"), "row 3: 'obs' is '1e39'"),
    (CLEAN.replace("-1.5", ""), "row 3: 'obs' is empty"),
    (CLEAN.replace("-1.5", "[1 2]"), "row 3: 'obs' is '[1 2]', but earlier rows have 1 values"),
    (CLEAN.replace("-1.5", "[1 ... 2]"), "row 3: 'obs'"),
    (CLEAN.replace("-2", "inf"), "row 4: 'reward' is 'inf'"),
    (CLEAN.replace("-2", "#DIV/0!"), "row 4: 'reward' is '#DIV/0!'"),
    (CLEAN.replace("-2", '"2,5"'), "row 4: 'reward' is '2,5'"),
    (CLEAN.replace("0.75", "0"), "row 3: 'action_prob' is '0'"),
    (CLEAN.replace("0.75", ""), "row 3: 'action_prob' is empty"),
    (CLEAN.replace("0.25", ""), "row 2: 'action_prob' is empty"),
    (CLEAN.replace("true,false", "2,false"), "row 3: 'terminated' is '2'"),
    (CLEAN.replace("3,0,", ",0,"), "row 4: 'episode_id' is empty"),
    (CLEAN.replace("7,1,", "7,0.5,"), "row 3: 'step' is '0.5'"),
    (CLEAN.replace("7,1,", "7,0,"), "repeats a step's number at row 3"),
    (CLEAN.replace("7,1,", "7,2,"), "missing before the one at row 3"),
    (CLEAN.replace("3,0,", "3,1,"), "lacks its start, step 0, and begins at row 4"),
    (CLEAN.replace("3,0,", "7,2,"), "goes on after its end at row 4"),
    (CLEAN.replace("-1.5", "[1, 2]"), "row 3 has 9 cells"),
    (CLEAN[:-10], "row 4 has 6 cells"),
    (CLEAN.replace("-1.5", '"-1.5'), "row 3 is not valid CSV"),
    (HEADER[:-1] + ",note\n" + "".join(ROWS).replace("\n", ',"a\n'), "row 2 is not valid CSV"),
    (CLEAN.replace("-1.5", '"1"5'), "row 3 is not valid CSV"),
    (CLEAN.replace("reward", "r"), "'action', 'r', 'terminated'"),
    (CLEAN.replace("truncated", "t"), "--column truncated=none"),
    (CLEAN.replace("step", "reward"), "columns 2 and 5 are both 'reward'"),
    (CLEAN.replace("step", "obs_0"), "both 'obs' and 'obs_0'"),
    (CLEAN.replace("step,obs", "obs_0,obs_2"), "go from 'obs_0' to 'obs_2'"),
    (ROWS[2] + HEADER + ROWS[0] + ROWS[1], "row 1 holds data above the header"),
    (EUROPEAN.replace("-2", "2.5"), "row 4: 'reward' is '2.5', but other numbers have a decimal comma"),
    (HEADER + '0,0,1,1,"1,234",1,0,1\n', "row 2: 'reward' is '1,234', but its comma may mark"),
    (as_csv([STEP | {"next_obs": [1, 3]}, END | {"next_obs": ""}]), "episode's next row at row 2"),
    (as_csv([END | {"next_obs": 1}]), "obs has 2 values, and next_obs 1"),
    (as_lines([STEP, END | {"obs": [1, None]}]), "row 2: 'obs' is [1, None]"),
    (as_lines([STEP | {"obs": {"x": 1}}, END | {"obs": {"y": 1}}]), "row 2: 'obs' is {'y': 1}"),
    (as_lines([END | {"reward": [1, 2]}]), "Give each step a row of its own"),
    (as_lines([STEP, END | {"action_prob": 0.5}]), "'action_prob'"),
    (as_lines([STEP, END])[:-20], "row 2 is not a JSON object"),
    (as_lines([STEP, "text", END]), "row 2 is not a JSON object"),
    ('{"obs": ' + "[" * 5000, "row 1 is not a JSON object"),
    (as_parquet([STEP, END | {"obs": [1, 2, 3]}]), "row 2: 'obs' is [1, 2, 3]"),
    (as_parquet([STEP, END | {"reward": float("nan")}]), "row 2: 'reward' is nan"),
    (as_parquet([STEP, END | {"obs": None}]), "row 2: 'obs' is empty"),
    (as_parquet([END])[:-20], "not a whole Parquet file"),
    (gzip.compress(CLEAN.encode())[:-20], "that the file is whole"),
    (np.random.default_rng(0).bytes(3000), "not a table"),
    (b"PK\x03\x04\x14\x00", "Save the table as CSV"),
    (" \n", "is empty"),
    (HEADER, "has no steps"),
]


@pytest.mark.parametrize(("content", "message"), BAD_TABLES, ids=[message for _, message in BAD_TABLES])
def test_a_bad_table_is_refused_with_its_location(content, message, any_batches):
    assert message in refusal(content)


@pytest.mark.parametrize(
    "clean", [CLEAN.encode(), as_lines([STEP, END]).encode(), as_parquet([STEP, END])], ids=len
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(clean):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(60):
        damaged = np.frombuffer(clean, np.uint8).copy()
        damaged[rng.integers(len(clean), size=2)] = rng.choice(list(b'\0\xff\n"[]{}(),;.-e%9 '), 2)
        try:
            assert np.isfinite(read(damaged.tobytes()).reward).all()
        except InputError:
            refused += 1
    assert refused > 15


@pytest.mark.parametrize(("name", "message"), [(".", "is not a file"), ("absent.csv", "No such file")])
def test_a_path_that_is_no_file_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        read_table(Path(name), {}, False, print)


@pytest.mark.parametrize("limit", ["MAX_STEPS", "MAX_BYTES"])
def test_a_table_over_the_limits_is_refused(limit, monkeypatch):
    monkeypatch.setattr(guards, limit, 2)
    assert "over the limit" in refusal(CLEAN)


def test_a_table_that_would_fill_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(guards, "_available_bytes", lambda: 100)
    assert "half of the memory" in refusal(CLEAN)


def test_pyarrow_is_not_imported_until_a_table_is_read():
    code = "import sys, distrl.datasets.opening; assert 'pyarrow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


ENCODINGS = {  # all that pyarrow writes besides a dictionary, and the columns that each takes
    "PLAIN": ["episode_id", "note", "action", "reward", "terminated"],
    "RLE": ["terminated"],
    "BYTE_STREAM_SPLIT": ["action", "reward"],
    "DELTA_BINARY_PACKED": ["action"],
    "DELTA_BYTE_ARRAY": ["episode_id", "note"],
    "DELTA_LENGTH_BYTE_ARRAY": ["episode_id", "note"],
}


def encoded(table, encodings, **options):
    out = io.BytesIO()
    pq.write_table(table, out, use_dictionary=False, column_encoding=encodings, **options)
    return out.getvalue()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string(), pa.string_view()], ids=str)
def test_parquet_is_read_alike_in_every_encoding(encoding, text_type):
    more = {"note": "x", "reward": 0.5, "action_prob": 0.5}
    records = [step | more | {"episode_id": f"day {day}"} for day in range(5) for step in (STEP, END)]
    table, expected = pa.Table.from_pylist(records), contents(read(as_lines(records)))
    for name in ("episode_id", "note"):
        table = table.set_column(table.column_names.index(name), name, table[name].cast(text_type))
    for name in ENCODINGS[encoding]:
        assert contents(read(encoded(table, {name: encoding}, row_group_size=7))) == expected


def test_text_that_parquet_stores_as_deltas_counts_towards_the_limits(monkeypatch):
    monkeypatch.setattr(guards, "MAX_BYTES", 100_000)
    table = pa.Table.from_pylist([END | {"episode_id": f"{'x' * 10_000}{day}"} for day in range(20)])
    assert "over the limit" in refusal(encoded(table, {"episode_id": "DELTA_BYTE_ARRAY"}))
