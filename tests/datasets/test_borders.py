"""Tables that lack the id, the flags or both, and those with large numbers, in every format."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logged import episodes_of

import distrl
from distrl.datasets.table.reader import read_table
from distrl.ope.callables import callable_target

# Episodes of 2, 3 and 1 steps. The second is truncated.
ID, STEP = [5, 5, 6, 6, 6, 7], [0, 1, 0, 1, 2, 0]
TERMINATED, TRUNCATED, DONE = [0, 1, 0, 0, 0, 1], [0, 0, 0, 0, 1, 0], [0, 1, 0, 0, 1, 1]


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def write(request):
    def written(**columns):
        rows = len(next(iter(columns.values())))
        columns = {"obs": [0.5] * rows, "action": [1] * rows, "reward": list(range(rows))} | columns
        path, records = Path(f"logs.{request.param}"), list(zip(*columns.values(), strict=True))
        if request.param == "parquet":
            pq.write_table(pa.table(columns), path)
        elif request.param == "jsonl":
            path.write_text(
                "".join(json.dumps(dict(zip(columns, one, strict=True))) + "\n" for one in records)
            )
        else:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([columns, *records])
        return path

    return written


def read(path, **columns):
    return read_table(path, columns, False, lambda share: None)


@pytest.mark.parametrize(
    ("columns", "is_cut"),
    [
        ({"terminated": TERMINATED, "truncated": TRUNCATED}, [0, 1, 0]),
        ({"terminated": TERMINATED, "truncated": TRUNCATED, "step": STEP, "episode": ID}, [0, 1, 0]),
        ({"done": DONE}, [0, 0, 0]),
        ({"done": DONE, "truncated": TRUNCATED}, [0, 1, 0]),
        ({"done": DONE, "terminated": TERMINATED}, [0, 1, 0]),
        ({"terminated": [*TERMINATED[:-1], 0], "truncated": TRUNCATED}, [0, 1, 1]),
        ({"step": STEP}, [0, 0, 0]),
        ({"step": [one + 1 for one in STEP]}, [0, 0, 0]),
        ({"step": STEP, "terminated": TERMINATED}, [0, 1, 0]),
        ({"step": STEP, "truncated": TRUNCATED}, [0, 1, 0]),
        ({"episode_id": ID}, [0, 0, 0]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_episodes_are_found_from_the_id_the_flags_or_the_step(write, columns, is_cut):
    logs = read(write(**columns))
    assert (logs.lengths.tolist(), logs.is_cut.tolist()) == ([2, 3, 1], is_cut)
    assert logs.reward.tolist() == list(range(6))


@pytest.mark.parametrize(
    "flags", [["done"], ["terminated"], ["truncated"], ["terminated", "truncated"]], ids="+".join
)
def test_rows_after_the_last_flag_are_an_open_episode(write, flags):
    assert read(write(**{flag: [0, 1, 0, 0, 0] for flag in flags})).is_open.tolist() == [False, True]


def test_without_any_of_them_each_row_is_a_decision(write):
    logs = write(action=[0, 1] * 3, action_prob=[0.5] * 6, request=list("abcdef"), version=["1.0"] * 6)
    summary = distrl.ope(logs, lambda observation: 1, estimators="is").summary
    assert (summary["episodes"], summary["is"]["v_target"]) == (6, pytest.approx(3))


@pytest.mark.parametrize(
    ("columns", "message", "remedy", "lengths"),
    [
        ({"game": ID}, "'game' may join its rows", {"episode_id": "game"}, [2, 3, 1]),
        ({"user": ID}, "'user' may join its rows", {"episode_id": "none"}, [1] * 6),
        ({"over": DONE}, "'over' may join its rows", {"done": "over"}, [2, 3, 1]),
        (
            {"terminated": TERMINATED, "late": TRUNCATED},
            "'late' holds flags",
            {"truncated": "late"},
            [2, 3, 1],
        ),
        ({"step": list(range(6))}, "shows where an episode ends", {"step": "none"}, [1] * 6),
        ({"done": [0, 0, 0, 0, 1, 1], "env": list("ababab")}, "take turns", {"episode_id": "env"}, [3, 3]),
    ],
)
def test_episodes_are_not_guessed_where_another_column_may_mark_them(
    write, columns, message, remedy, lengths
):
    with pytest.raises(distrl.InputError, match=message):
        read(write(**columns))
    assert read(write(**columns), **remedy).lengths.tolist() == lengths


def test_a_counter_alone_shows_missing_rows(write):
    with pytest.raises(distrl.InputError, match="steps are missing before the one at row"):
        read(write(step=[0, 1, 0, 2]))


@pytest.mark.parametrize(("first", "apart"), [(40_000_000, 1), (1_700_000_000_000, 1), (1.7e9, 0.25)])
def test_large_numbers_keep_their_last_digits(write, first, apart):
    """Only the action that names the observation's parity is rewarded."""
    rng = np.random.default_rng(0)
    state, action = rng.integers(4, size=200), rng.integers(2, size=200)
    columns = {"obs": first + apart * state, "action": action, "reward": 1 * (action == state % 2)}
    ends = {"episode_id": list(range(200)), "terminated": [True] * 200, "truncated": [False] * 200}
    logs = write(**{name: one.tolist() for name, one in columns.items()}, action_prob=[0.5] * 200, **ends)
    summary = distrl.ope(logs, lambda obs: (obs - first) // apart % 2).summary
    assert [summary[name]["v_target"] for name in ("dm", "wis", "dr")] == pytest.approx([1] * 3)


def test_a_whole_number_that_no_float_holds_is_refused(write):
    assert read(write(obs=[1_700_000_000 * 10**9])).obs["obs"].tolist() == [[1.7e18]]
    with pytest.raises(distrl.InputError, match="Subtract an offset"):
        read(write(obs=[1_700_000_000 * 10**9 + 1]))


def test_a_callable_is_not_estimated_from_a_recording_that_has_lost_digits():
    logs = replace(episodes_of([4], 40_000_000 + np.arange(4), [0] * 4, [1] * 4), is_rounded=True)
    with pytest.raises(distrl.InputError, match="lost the last digits"):
        callable_target(lambda obs: obs % 2, logs, False, False, lambda share: None)


def test_a_missing_row_among_tiny_observations_is_found(write):
    with pytest.raises(distrl.InputError, match="next_obs is not the obs"):
        read(
            write(
                obs=[1e-9, 3e-9],
                next_obs=[2e-9, 4e-9],
                episode_id=[0, 0],
                terminated=[0, 1],
                truncated=[0, 0],
            )
        )
