import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
import typer
import yaml
from commands import rows, summary
from storage import contents

import distrl
from distrl.cli import grid
from distrl.cli.commands.configs import check
from distrl.cli.commands.training import learner, train
from distrl.core.errors import InputError
from distrl.learner.reporter import Reporter

SMALL = ["actors=1", "envs_per_actor=1", "ppo.rollout_length=16", "steps=48", "compile=eager", "run_dir=g"]
TWO_SEEDS = ["env=CartPole-v1", "vectorize=false", "deterministic=true", "seed=0,1"]
OTHER_RUN = Path(__file__).parents[1] / "fixtures" / "run-format-4-sac"

moves = pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let go of an open directory")


def exit_status(*arguments):
    with pytest.raises(typer.Exit) as ending:
        train([*SMALL, *arguments])
    return ending.value.exit_code


def statuses(capsys, directory="g"):
    table, _, advice = capsys.readouterr().out.partition("\n\n")
    assert advice == f"To compare them: distrl report {directory}\n"
    return [line.split("  ", 1)[1].strip().split("  ")[0] for line in table.splitlines()[1:]]


def once(monkeypatch, action, at_step):
    report = Reporter.report

    def report_and_act(reporter, last=False):
        report(reporter, last)
        if reporter._progress.env_steps == at_step:
            monkeypatch.setattr(Reporter, "report", report)
            action()

    monkeypatch.setattr(Reporter, "report", report_and_act)


def press_ctrl_c_once(monkeypatch, at_step):
    once(monkeypatch, lambda: signal.raise_signal(signal.SIGINT), at_step)


def before_each_cell(monkeypatch, *actions):
    """The last moment at which the grid could choose a path."""
    run_learner, left = grid.run_learner, iter(actions)

    def act_and_run(*arguments, **options):
        next(left)()
        return run_learner(*arguments, **options)

    monkeypatch.setattr(grid, "run_learner", act_and_run)


def another_grid_at(path):
    shutil.copytree(OTHER_RUN, f"{path}/seed=1")
    return contents(path)


@pytest.mark.slow
def test_ctrl_c_stops_the_grid_and_the_same_command_does_what_is_left(monkeypatch, capsys):
    handler = signal.getsignal(signal.SIGINT)

    press_ctrl_c_once(monkeypatch, at_step=16)
    assert (exit_status(*TWO_SEEDS), statuses(capsys)) == (130, ["interrupted", "not run"])
    assert summary("g/seed=0")["env_steps"] == 16

    press_ctrl_c_once(monkeypatch, at_step=48)  # too late to stop that run
    assert (exit_status(*TWO_SEEDS), statuses(capsys)) == (130, ["finished", "not run"])
    assert [row["env_steps"] for row in rows("g/seed=0")] == [16, 32, 48]
    finished = summary("g/seed=0")

    assert (exit_status(*TWO_SEEDS), statuses(capsys)) == (0, ["finished", "finished"])
    assert summary("g/seed=0") == finished
    assert signal.getsignal(signal.SIGINT) is handler

    train([*SMALL, *TWO_SEEDS, "seed=1", "run_dir=alone"])  # a cell learns what it would outside a grid
    in_grid, alone = ([row["value_loss"] for row in rows(one)] for one in ("g/seed=1", "alone"))
    assert in_grid == alone != [row["value_loss"] for row in rows("g/seed=0")]


def test_a_failed_cell_does_not_keep_the_next_from_running(capsys, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert exit_status("env=CartPole-v1", f"metrics_port={port},0") == 1
    assert statuses(capsys) == ["failed", "finished"]
    assert f"metrics_port={port} failed" in caplog.text


@pytest.mark.slow
@moves
def test_a_grid_follows_its_directory_and_leaves_the_grid_at_its_old_path_alone(
    monkeypatch, capsys, caplog, tmp_path
):
    other, moved = {}, tmp_path.resolve() / "moved"
    caplog.set_level("INFO", "distrl")

    def move_again():
        Path("first").rename("moved")
        other.update(another_grid_at("g"))
        press_ctrl_c_once(monkeypatch, at_step=16)

    once(monkeypatch, lambda: Path("g").rename("first"), at_step=16)
    before_each_cell(monkeypatch, lambda: None, move_again)
    assert exit_status(*TWO_SEEDS) == 130
    assert statuses(capsys, moved) == ["finished", "interrupted"]
    assert f"To resume it, use the same command with run_dir={moved}." in caplog.text
    assert [summary(moved / cell)["env_steps"] for cell in ("seed=0", "seed=1")] == [48, 16]
    assert contents("g") == other and not os.path.exists("first")


@pytest.mark.slow
@moves
def test_a_grid_whose_directory_is_deleted_goes_on_beside_it(monkeypatch, capsys, tmp_path):
    other, recovered = {}, tmp_path.resolve() / "g-recovered-2"
    Path("g-recovered").mkdir()

    def replace_the_grid():
        shutil.rmtree("g")
        other.update(another_grid_at("g"))

    before_each_cell(monkeypatch, lambda: None, replace_the_grid)
    assert exit_status(*TWO_SEEDS) == 0
    assert statuses(capsys, recovered) == ["finished", "finished"]
    assert summary(recovered / "seed=1")["env_steps"] == 48
    assert contents("g") == other and not os.listdir("g-recovered")


@pytest.mark.slow
@moves
@pytest.mark.parametrize(
    ("deleted", "taken", "first"), [("g", "g", "g-recovered/seed=0"), ("g/seed=0", "h", "g/seed=0-recovered")]
)
def test_a_live_cell_whose_directory_is_deleted_stays_with_its_grid(deleted, taken, first, monkeypatch):
    other = {}

    def delete():
        shutil.rmtree(deleted)
        other.update(another_grid_at(taken))

    once(monkeypatch, delete, at_step=16)
    assert exit_status(*TWO_SEEDS) == 0
    assert summary(first)["env_steps"] == summary(Path(first).with_name("seed=1"))["env_steps"] == 48
    assert contents(taken) == other


def test_a_failed_cell_shows_only_figures_of_its_own(monkeypatch, capsys):
    def take_the_directory():
        another_grid_at("g")
        Path("g/seed=1/summary.json").write_text('{"status": "finished", "env_steps": 777}')

    before_each_cell(monkeypatch, lambda: None, take_the_directory)
    untrained = ["env=Pendulum-v1", "algorithm=ddpg", "eval_every=null", "steps=1"]  # it ends in its warm-up
    with pytest.raises(typer.Exit):
        train([*(one for one in SMALL if "ppo" not in one), *untrained, "seed=0,1"])
    assert [line.split()[:3] for line in capsys.readouterr().out.splitlines()[1:3]] == [
        ["seed=0", "failed", str(summary("g/seed=0")["env_steps"])],
        ["seed=1", "failed", "-"],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["env=CartPole-v1,CartPol-v1"], "cell env=CartPol-v1: .*Did you mean"),
        (["env=CartPole-v1", "gamma=0,99"], "cell gamma=99: gamma is 99"),
        (["env=CartPole-v1", "actors=1,300"], "cell actors=300: .*at most 256"),
        (["env=CartPole-v1", "seed=0,1", "record=all.distrl"], "record=true"),
        (["env=CartPole-v1", "seed=0,1", f"run_dir={__file__}"], "cannot be written"),
        (["env=CartPole-v1", "seed=0,1", "init_from=nowhere"], "cell seed=0: .*nowhere"),
    ],
)
def test_one_bad_cell_keeps_all_from_starting(arguments, message):
    with pytest.raises(InputError, match=message):
        train([*SMALL, *arguments])
    assert not os.path.exists("g")


def test_a_cell_whose_directory_is_taken_keeps_all_from_starting():
    Path("g/seed=1").mkdir(parents=True)
    Path("g/seed=1/metrics.jsonl").touch()
    with pytest.raises(InputError, match="cell seed=1"):
        train([*SMALL, "env=CartPole-v1", "seed=0,1"])
    assert os.listdir("g") == ["seed=1"]


def test_a_grids_directory_is_not_taken_for_a_run():
    Path("g/seed=0/checkpoints").mkdir(parents=True)
    with pytest.raises(InputError, match=r"g holds a grid of runs.* longer list"):
        train([*SMALL, "env=CartPole-v1", "seed=2"])
    with pytest.raises(InputError, match=r"Give one of them, such as g.seed=0"):
        distrl.load_policy("g")


def test_a_learner_refuses_a_grid():
    with pytest.raises(InputError, match=r"only `distrl train`.* such as seed=0"):
        learner(["env=CartPole-v1", "seed=0,1"])


def test_check_prints_each_cells_config(capsys):
    check([*SMALL, "env=CartPole-v1", "network.hidden=[4],[8,8]"])
    configs = yaml.safe_load_all(capsys.readouterr().out)
    assert [(one["network"]["hidden"], Path(one["run_dir"]).name) for one in configs] == [
        ([4], "network.hidden=4"),
        ([8, 8], "network.hidden=8_8"),
    ]
