import json
import os
import socket
from contextlib import closing
from pathlib import Path

import pytest
from commands import PATIENCE, free_port, rows, scrape, summary, wait_until
from sleepy import SLEEPY_RUN

from distrl.checkpoint.directory import RunDirectory
from distrl.cli.commands import status as command
from distrl.core.errors import InputError
from distrl.telemetry.catalog import ACTOR_METRICS, LEARNER_METRICS
from distrl.telemetry.prometheus import Exporter


@pytest.fixture
def status(capsys):
    def ask(target, seconds=0.2, as_json=True):
        command.status(target and str(target), seconds, as_json)
        out = capsys.readouterr().out
        return json.loads(out) if as_json else out

    return ask


@pytest.fixture
def patient(monkeypatch):
    """So that a slow machine gets to the end of a script too."""
    monkeypatch.setattr(command, "_PATIENCE", PATIENCE)


class Scripted(Exporter):
    """Serves one reading after the other, and then stays at the last."""

    def __init__(self, *readings):
        super().__init__(LEARNER_METRICS, "127.0.0.1", 0)
        self._readings = list(readings)

    def collect(self):
        if self._readings:
            self.metric_values = self._readings.pop(0)
        return super().collect()


def reading(steps, wait, update):
    phases = {"phase_seconds/wait": wait, "phase_seconds/update": update, "fleet_phase_seconds/env": wait}
    return {"env_steps": steps, "actors_connected": 1, **phases}


@pytest.mark.slow
def test_status_follows_a_run_that_starts_trains_is_killed_and_finishes(commands, status):
    port, listen = free_port(), f"tcp://127.0.0.1:{free_port()}"
    run = "learner", *SLEEPY_RUN, "run_dir=runs/a", f"listen={listen}", f"metrics_port={port}"
    learner = commands.start(*run, "checkpoint_seconds=0.5")
    wait_until(lambda: "distrl_env_steps_total" in scrape(port))
    assert status("runs/a")["state"] == "no_actors"

    commands.start("actor", "--learner", listen, "--count", 2)
    wait_until(lambda: scrape(port)["distrl_actors_connected"] == 2 and len(rows("runs/a")) > 1)
    before = scrape(port)["distrl_env_steps_total"]
    (live,) = json.loads(commands.run("status", "--json", "--seconds", 1).out)["runs"]
    assert (live["run"], live["live"], live["state"]) == ("runs/a", True, "actors")
    assert (live["actors_connected"], live["actors_wanted"], live["target_steps"]) == (2, 2, 1_000_000)
    assert before < live["env_steps"] <= scrape(port)["distrl_env_steps_total"]
    text = status(f"127.0.0.1:{port}", 1, as_json=False)
    assert "2 connected, 2 wanted" in text and "The actors are the bottleneck." in text

    learner.kill()
    learner.wait()
    with closing(Exporter(LEARNER_METRICS, "127.0.0.1", port)) as another_run:
        another_run.metric_values = reading(10**9, 1, 1)
        killed = status("runs/a")
        with pytest.raises(InputError, match="No run is live"):
            status(None)
    assert (killed["live"], killed["state"]) == (False, "killed")
    assert killed["env_steps"] == rows("runs/a")[-1]["env_steps"]

    learner = commands.start(*run, "steps=1", f"linger_seconds={PATIENCE}")
    wait_until(lambda: scrape(port).get("distrl_run_finished"))
    assert status(f"127.0.0.1:{port}")["state"] == status("runs/a")["state"] == "finished"
    learner.terminate()
    learner.ends_with(0)
    finished = status("runs/a")
    assert (finished["live"], finished["state"]) == (False, "finished")
    assert finished["env_steps"] == summary("runs/a")["env_steps"]
    assert finished.keys() == killed.keys() == live.keys()


@pytest.mark.usefixtures("patient")
def test_only_whole_updates_are_compared(status):
    """From the first reading, which was taken as a long update began, the learner would seem the limit."""
    readings = [reading(0, 0, 0), reading(10, 0, 50), *[reading(10, 4, 50)] * 2, reading(30, 9, 51)]
    with closing(Scripted(*readings)) as learner:
        report = status(learner.url, 0.5)
    assert (report["state"], report["watched_seconds"], report["steps_per_second"]) == ("actors", 10, 2)


@pytest.mark.usefixtures("patient")
def test_a_restart_between_readings_is_not_taken_for_negative_time(status):
    readings = [reading(90, 0, 500), reading(100, 0, 600), {}, reading(80, 0, 0), reading(90, 9, 1)]
    with closing(
        Scripted(*readings, *(reading(90 + 10 * i, 9 + 9 * i, 1 + i) for i in range(1, 9)))
    ) as learner:
        report = status(learner.url, 0.3)
    assert (report["state"], report["steps_per_second"]) == ("actors", 1)


def test_a_learner_is_starting_or_in_a_long_update_or_stuck(status):
    with closing(Scripted()) as learner:
        assert status(learner.url)["state"] == "starting"
        learner.metric_values = reading(10, 1, 1)
        assert status(learner.url, 0.01)["verdict"] == "The learner is in one long update, or stuck."
        learner.stall_seconds = -1
        assert status(learner.url)["verdict"] == "The learner is stuck."


def test_a_run_without_metrics_is_live_and_hides_no_other(status):
    with (
        RunDirectory("runs/a").claimed(),
        RunDirectory("runs/sweep/b").claimed(),
        RunDirectory("runs/sweep/c").claimed(),
        closing(Scripted()) as learner,
    ):
        Path("runs/sweep/b/.metrics_url").write_text("garbled")
        Path("runs/sweep/c/.metrics_url").write_text(learner.url)
        states = {one["run"]: one["state"] for one in status(None)["runs"]}
    assert states == {"runs/a": "unreachable", "runs/sweep/b": "unreachable", "runs/sweep/c": "starting"}


@pytest.mark.parametrize("ending", ["finished", "interrupted", "failed"])
def test_an_ended_run_is_read_from_its_files_which_stay_as_they_are(status, ending):
    os.mkdir("run")
    Path("run/summary.json").write_text(json.dumps({"status": ending, "env_steps": 12345, "updates": 6}))
    assert status("run")["state"] == ending
    assert "12,345, in 6 updates" in status("run", as_json=False)
    assert os.listdir("run") == ["summary.json"]


@pytest.mark.parametrize(
    "text",
    [
        '{"env_st',
        "[1]",
        "[" * 50_000,
        '{"status": [], "env_steps": "x", "updates": NaN}',
        f'{{"updates": {"9" * 400}}}',
    ],
    ids=["torn", "list", "deep", "types", "huge"],
)
def test_damaged_files_give_what_is_left_of_them(status, text):
    os.mkdir("run")
    Path("run/metrics.jsonl").write_text('{"episodes": 3}\n{"episodes": 4}\n{"episodes": 5')
    Path("run/summary.json").write_text(text)
    os.mkfifo("run/.lock")
    report = status("run")
    assert (report["state"], report["episodes"], report["updates"]) == ("killed", 4, None)
    assert "killed" in status("run", as_json=False)


def test_a_success_rate_is_shown_only_where_there_is_one(status):
    os.mkdir("run")
    Path("run/summary.json").write_text('{"status": "finished", "success_rate": null}')
    assert status("run")["success_rate"] is None and "Success" not in status("run", as_json=False)
    with closing(Scripted({"env_steps": 1, "run_finished": 1, "success_rate": 0.99999})) as learner:
        assert "Success    99.9% of recent episodes" in status(learner.url, as_json=False)


def test_a_peers_text_cannot_steer_the_terminal(status):
    figures = {"env_steps": 1, "run_finished": 1, "received_steps": 9, "discarded_steps/\x1b[2Jstale": 8}
    with closing(Scripted(figures)) as learner:
        assert "8 [2Jstale of 9 steps received" in status(learner.url, as_json=False)


def test_a_bad_target_says_what_to_give_instead(status):
    Path("file").touch()
    for target, message in [(".", "holds no run"), ("file", "neither a directory"), (None, "No run is live")]:
        with pytest.raises(InputError, match=message):
            status(target)
    Path("grid/seed=0/checkpoints").mkdir(parents=True)
    with pytest.raises(InputError, match=r"such as grid.seed=0"):
        status("grid")
    for seconds in (0, -1, float("nan"), 1e9):
        with pytest.raises(InputError, match="--seconds"):
            status(".", seconds)
    with (
        closing(Exporter(ACTOR_METRICS, "127.0.0.1", 0)) as actor,
        pytest.raises(InputError, match="actor's"),
    ):
        actor.metric_values = {"actor_connected": 1}
        status(actor.url)


def test_the_exit_status_tells_a_wrong_target_from_a_learner_that_is_gone(commands):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        gone = commands.run("status", f"127.0.0.1:{deaf.getsockname()[1]}", "--json", status=1)
    wrong = commands.run("status", "runs/typo", "--json", status=2)
    assert "Nothing listens" in gone.err and "run_dir" in wrong.err
    assert gone.out + wrong.out == "" and "Traceback" not in gone.err + wrong.err
