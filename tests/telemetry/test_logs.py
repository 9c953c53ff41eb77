from contextlib import closing

import pytest
from commands import rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrl.telemetry.logs import JsonLines


@pytest.mark.parametrize("tail", ['{"env_steps": 30}\n', '{"env_st'])
def test_resuming_drops_rows_of_lost_work_and_a_torn_line(tmp_path, tail):
    (tmp_path / "metrics.jsonl").write_text('{"env_steps": 10}\n{"env_steps": 20}\n' + tail)
    with closing(JsonLines(tmp_path / "metrics.jsonl", 20)) as log:
        log.write({"env_steps": 25})
    assert [row["env_steps"] for row in rows(tmp_path)] == [10, 20, 25]


def test_a_damaged_row_that_seems_to_be_a_late_one_costs_no_other(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"env_steps": {n}}}\n' for n in (10, 90, 30, 40)))
    JsonLines(tmp_path / "metrics.jsonl", 30).close()
    assert [row["env_steps"] for row in rows(tmp_path)] == [10, 90, 30]


FILLING = """
import resource, sys
from pathlib import Path
from distrl.telemetry import logs

logs._REOPEN_SECONDS = 0
log = getattr(logs, sys.argv[1])(Path(sys.argv[2]), 0)
before = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
try:
    for step in range(10**6):
        log.write({"env_steps": step})
except OSError:
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    log.write({"env_steps": -1})
log.close()
"""


def test_a_row_that_does_not_fit_is_written_whole_once_there_is_room(commands):
    commands.python("-c", FILLING, "JsonLines", "metrics.jsonl").ends_with(0)
    *early, last = (row["env_steps"] for row in rows("."))
    assert (early, last) == (list(range(33)), -1)


@pytest.mark.slow
def test_tensorboard_recovers_from_a_failed_write_without_a_traceback(commands):
    assert commands.python("-c", FILLING, "TensorBoard", "board").ends_with(0).err == ""
    assert EventAccumulator("board").Reload().Scalars("env_steps")[-1].value == -1
