"""Runs docs/how-to/tuning.md, and reads back what Optuna, W&B and MLflow have stored."""

import json
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import doc_blocks
import pytest

PAGE = Path(__file__).parents[1] / "docs/how-to/tuning.md"
NO_NETWORK = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",  # which would ask a cloud's metadata server
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
HOPELESS_TRIAL = """
```python
study.enqueue_trial({"learning_rate": 1e-9})
study.optimize(objective, n_trials=1)
```
"""
_BLOCK, _HEAD = 32768, struct.Struct("<4xHB")  # of LevelDB's log, which W&B writes


def rows(name):
    return [json.loads(line) for line in Path("runs", name, "metrics.jsonl").read_text().splitlines()]


def wandb_records():
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path("wandb").glob("offline-run-*/*.wandb")
    data, at, record = path.read_bytes(), 7, b""
    while (at := at if -at % _BLOCK >= _HEAD.size else at + -at % _BLOCK) < len(data):
        size, kind = _HEAD.unpack_from(data, at)
        record, at = record + data[at + _HEAD.size : at + _HEAD.size + size], at + _HEAD.size + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""


def check_optuna():
    import optuna

    trials = optuna.load_study(study_name="cartpole", storage="sqlite:///optuna.db").trials
    assert [one.state.name for one in trials] == ["COMPLETE", "COMPLETE", "PRUNED"]
    assert trials[0].datetime_start < trials[1].datetime_complete
    assert trials[1].datetime_start < trials[0].datetime_complete
    for trial in trials:
        own = rows(name := f"cartpole/{trial.number}")
        first_of_each_stage = {row["env_steps"] // 4000: row["mean_return"] for row in reversed(own)}
        assert trial.intermediate_values == {
            stage: one for stage, one in first_of_each_stage.items() if stage
        }
        assert trial.value == own[-1]["mean_return"]
        status = json.loads(Path("runs", name, "summary.json").read_text())["status"]
        assert (status, own[-1]["env_steps"] < 12_000) == (
            ("stopped", True) if trial.state.name == "PRUNED" else ("finished", False)
        )


def check_wandb():
    logged = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records()
        if record.HasField("history")
    ]
    assert logged and [{key: one for key, one in row.items() if key[0] != "_"} for row in logged] == rows(
        "wandb"
    )


def check_mlflow():
    with closing(sqlite3.connect("mlflow.db")) as store:
        assert store.execute("select status from runs").fetchall() == [("FINISHED",)]
        assert ("env", "CartPole-v1") in store.execute("select key, value from params").fetchall()
        logged = set(store.execute("select key, step, value from metrics"))
    known = ((key, row["env_steps"], one) for row in rows("mlflow") for key, one in row.items())
    assert logged and logged == {one for one in known if one[2] is not None}


@pytest.mark.slow
def test_each_tool_stores_the_runs_rows_and_a_hopeless_trial_is_pruned(commands, monkeypatch, tmp_path):
    directories = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in (NO_NETWORK | directories).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CXX", "no-such-compiler")  # each learner would begin to build the kernels
    Path("page.md").write_text(PAGE.read_text("utf-8") + HOPELESS_TRIAL, "utf-8")
    process = commands.python(doc_blocks.__file__, "page.md")
    assert process.wait(600) == 0, process.out + process.err
    assert "Overriding environment" not in process.err
    check_optuna()
    check_wandb()
    check_mlflow()
