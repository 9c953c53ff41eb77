import math
import os
from pathlib import Path

import pytest
from written_runs import write_run

from distrl.checkpoint.directory import RunDirectory
from distrl.core.errors import InputError
from distrl.report import runs
from distrl.report.runs import MAX_ROWS, read_runs


def only(path):
    (run,) = read_runs([path])
    return run


def points(run, metric, clock="env_steps"):
    return list(zip(*run.history.curve(metric, clock), strict=True))


def append(path, data):
    with (path / "metrics.jsonl").open("ab") as file:
        file.write(data)


def test_runs_are_found_below_a_directory_and_each_is_read_once():
    for name in ("all/a/seed-0", "all/b/seed-0", "all/.trash/old"):
        write_run(name)
    os.symlink("..", "all/a/loop")
    assert [run.name for run in read_runs(["all", "all/a/seed-0/"])] == ["a/seed-0", "b/seed-0"]


def test_a_directory_with_no_runs_or_too_many_is_refused(monkeypatch):
    write_run("all/a"), write_run("all/b"), os.mkdir("empty")
    monkeypatch.setattr(runs, "MAX_RUNS", 1)
    problems = {
        "no": "does not exist",
        "empty": "holds no run",
        "all/a/config.yaml": "is a file",
        "all": "limit",
    }
    for place, message in problems.items():
        with pytest.raises(InputError, match=message):
            read_runs([place])


def test_what_a_pattern_matches_beside_runs_is_left_out_with_a_warning(caplog):
    write_run("run"), Path("run.log").touch()
    assert [run.name for run in read_runs(["run.log", "run"])] == ["run"]
    assert "run.log is a file" in caplog.text


def test_a_run_that_has_written_nothing_yet_is_found():
    with RunDirectory("grid/run").claimed():
        assert (only("grid").status, len(only("grid").history)) == ("running", 0)


def test_a_run_is_live_only_while_a_learner_holds_it():
    path = write_run("run", status=None)
    append(path, b'{"format": 1, "env_steps": 300, "mean_return": 9')
    with RunDirectory(path).claimed():
        live = only(path)
    assert (live.status, live.final("mean_return"), live.notes) == ("running", 2, [])
    assert only(path).status == "killed"


def test_damaged_lines_and_values_cost_only_themselves():
    path = write_run("run", [None, 1, math.nan, math.inf, 10**400, "text", 1e300, 2])
    append(path, b"\0\xff\n[1]\n\n" + b"[" * 5000 + b'\n{"env_steps": 900, "mean_return": 3}\r\n')
    run = only(path)
    assert points(run, "mean_return") == [(200, 1), (800, 2), (900, 3)]
    assert "skipped: 3" in run.notes[0] and "out of mean_return" in run.notes[1]


def test_a_resumed_runs_time_is_summed_over_its_starts():
    seconds = [(1, 2), (2, 4), (0.5, 1), (1, 3)]
    rows = [{"phase_seconds/wait": wait, "phase_seconds/update": update} for wait, update in seconds]
    history = only(write_run("run", range(4), rows=rows)).history
    assert history.seconds_by_phase("phase_seconds") == {"wait": 3, "update": 7}


def test_rows_of_lost_work_give_way_to_later_ones():
    path = write_run("run", [1, 2, 3])
    append(path, b'{"env_steps": 150, "mean_return": 7}\n')
    assert points(only(path), "mean_return") == [(100, 1), (150, 7)]


def test_an_evaluation_is_placed_once_where_its_policy_was_made():
    rows = [{}, *[{"eval_return": 5, "eval_version": 0}] * 2, *[{"eval_return": 5, "eval_version": 3}] * 2]
    run = only(write_run("run", range(5), rows=rows))
    assert points(run, "eval_return") == [(0, 5), (300, 5)]
    assert points(run, "eval_return", "run_seconds") == [(0, 5), (6, 5)]


def test_a_long_run_is_sampled_evenly_from_its_first_row_to_its_last():
    path = write_run("run", range(20_000))
    append(path, b'{"env_steps": 2')
    run = only(path)
    steps, returns = run.history.curve("mean_return")
    assert (len(steps), returns[0], returns[-1], run.notes) == (MAX_ROWS, 0, 19_999, [])
    assert (steps == 100 * (returns + 1)).all() and max(returns[1:] - returns[:-1]) < 30


def test_rows_of_a_newer_format_are_not_guessed_at():
    run = only(write_run("run", [1], rows=[{"format": 2}]))
    assert run.final("mean_return") is None and "newer distrl" in run.notes[0]


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("fixtures/run-format-*")), ids=lambda path: path.name
)
def test_the_rows_of_every_stored_format_end_where_its_summary_does(path):
    run = only(path)
    assert (run.status, run.notes) == ("finished", [])
    for metric in ("env_steps", "mean_return"):
        assert run.history.last(metric) == run.summary[metric]
