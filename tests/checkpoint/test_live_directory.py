"""A live run whose directory is moved, deleted or damaged."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import rows, summary, wait_until
from logged import Lake, write_table
from storage import DDPG, SMALL, contents, holds_its_whole_replay, next_save, rows_until, train_through
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distrl
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.layout import is_claimed
from distrl.datasets.opening import open_dataset

pytestmark = pytest.mark.skipif(
    sys.platform == "win32", reason="Windows does not let go of an open directory"
)

OTHER_RUN = Path(__file__).parents[1] / "fixtures" / "run-format-4-sac"
EVERYTHING = DDPG | {"record": True, "tensorboard": True, "eval_every": 500, "eval_episodes": 1}


@pytest.fixture(autouse=True)
def many_blocks_and_rows(monkeypatch):
    monkeypatch.setattr("distrl.replay.blocks.BLOCK_BYTES", 8000)
    monkeypatch.setattr("distrl.learner.reporter._ROW_SECONDS", 0.05)


def under_way(run_dir):
    """Returns the rows so far."""
    yield from rows_until(
        lambda row: row["updates"] and Path(run_dir, "checkpoints/best.safetensors").exists()
    )
    yield from next_save(run_dir)
    return rows(run_dir)


def delete(path):
    """As a user would repeat `rm -r`, if the learner adds a file meanwhile."""
    wait_until(lambda: shutil.rmtree(path, ignore_errors=True) or not os.path.exists(path))


def require_complete(run, early_rows):
    directory, written = RunDirectory(run.dir), rows(run.dir)
    steps = directory.latest().progress.env_steps
    assert steps == summary(run.dir)["env_steps"] == run.summary["env_steps"] == written[-1]["env_steps"]
    assert written[: len(early_rows)] == early_rows != []
    assert holds_its_whole_replay(run.dir, written[-1])
    assert directory.best().progress.evaluation and (run.dir / "config.yaml").exists()
    assert open_dataset(str(run.dir), {}, False, lambda share: None).steps >= steps
    events = EventAccumulator(str(run.dir / "tensorboard")).Reload().Scalars("env_steps")
    assert [event.step for event in events] == [row["env_steps"] for row in written]


def test_a_run_follows_its_directory_and_leaves_the_runs_that_take_its_path_alone(tmp_path):
    Path("a").mkdir()
    Path("link").symlink_to("a")
    early, others = [], {}

    def repoint():
        Path("link").unlink()
        Path("link").symlink_to("b")

    moves = [  # what happens, where another run then appears, and where this one is
        (repoint, "b/run", "a/run"),
        (lambda: Path("a/run").rename("a/renamed"), "a/run", "a/renamed"),
        (lambda: Path("a").rename("c"), "a/renamed", "c/renamed"),
        (lambda: os.chdir("b"), "b/link/run", "c/renamed"),
    ]

    def story():
        early.extend((yield from under_way("link/run")))
        for move, taken, place in moves:
            move()
            shutil.copytree(OTHER_RUN, tmp_path / taken)
            yield from next_save(tmp_path / place)
            assert is_claimed(tmp_path / place) and not is_claimed(tmp_path / taken)
        others.update(
            {one: contents(tmp_path / one) for one in ("b/run", "c/run", "a/renamed", "b/link/run")}
        )

    run = train_through(story(), **EVERYTHING, run_dir="link/run")
    assert run.dir == tmp_path.resolve() / "c/renamed"
    require_complete(run, early)
    assert rows(run.dir)[-1]["checkpoint_failures"] == 0
    for name, found in others.items():
        assert contents(tmp_path / name) == found
        assert sorted(found.values()) == sorted(contents(OTHER_RUN).values())


def test_a_run_whose_directory_is_deleted_is_saved_whole_beside_it(tmp_path, caplog):
    early, second = [], {}

    def story():
        early.extend((yield from under_way("runs/run")))
        delete("runs")
        shutil.copytree(OTHER_RUN, "runs/run")
        second.update(contents("runs/run"))
        yield from next_save("runs/run-recovered")
        yield from next_save("runs/run-recovered")
        assert Path("runs/run-recovered/.metrics_url").read_text().startswith("http")
        delete("runs/run-recovered")  # with only the last save still to come
        Path("runs/run-recovered").mkdir()

    run = train_through(story(), **EVERYTHING | {"record": "runs/run/episodes.distrl"}, run_dir="runs/run")
    assert run.dir == tmp_path.resolve() / "runs/run-recovered-2"
    assert f"The run goes on in {run.dir}" in caplog.text
    require_complete(run, early)
    assert contents("runs/run") == second
    assert not os.listdir("runs/run-recovered")


@pytest.mark.slow
def test_a_second_learner_at_a_deleted_path_keeps_its_files_and_the_first_says_where_it_is(
    commands, tmp_path
):
    keys = ("env=CartPole-v1", "actors=1", "compile=traced", "learner_threads=1", "run_dir=run", "steps=1e9")
    first = commands.start("train", *keys, "checkpoint_seconds=1000")
    wait_until(lambda: rows("run"))
    delete("run")
    distrl.train(env="CartPole-v1", **SMALL, run_dir="run", steps=1)
    second = contents("run")
    wait_until(Path("run-recovered/config.yaml").exists)  # without waiting for `checkpoint_seconds`
    first.terminate()
    first.ends_with(143)
    steps = RunDirectory("run-recovered").latest().progress.env_steps
    assert f"saved at step {steps:,} in {tmp_path.resolve() / 'run-recovered'}" in first.err
    assert "/proc/" not in first.err and "Traceback" not in first.err
    assert contents("run") == second


def test_a_live_run_writes_its_damaged_and_deleted_files_again():
    early = []

    def story():
        early.extend((yield from under_way("run")))
        first, second, *_ = sorted(Path("run/replay").glob("block-*"))
        for path in (first, Path("run/checkpoints/best.safetensors")):
            os.truncate(path, 100)
        for path in (second, "run/metrics.jsonl", "run/episodes.distrl", "run/config.yaml"):
            os.unlink(path)
        delete("run/tensorboard")
        yield from next_save("run")

    run = train_through(story(), **EVERYTHING, run_dir="run")
    assert run.dir == Path("run")
    require_complete(run, early)


def test_checkpoints_get_estimates_from_logs_after_a_move_and_a_change_of_directory(tmp_path):
    lake = Lake()
    logs = write_table("lake.csv", lake.log(lake.soft_best(0.5), 50, np.random.default_rng(0)))

    def story():
        yield
        Path("run").rename("moved")
        Path("elsewhere").mkdir()
        os.chdir("elsewhere")

    keys = {"env": "FrozenLake-v1", "ope_dataset": os.path.relpath(logs), "checkpoint_seconds": 1000}
    run = train_through(story(), **SMALL, **keys, steps=1, run_dir="run")
    assert run.summary["ope_env_steps"] == run.summary["env_steps"]
    assert sorted(os.listdir(tmp_path)) == ["elsewhere", "lake.csv", "moved"] and not os.listdir()


def test_a_directory_whose_lock_file_is_deleted_gets_no_second_learner_before_the_first_has_left():
    first = RunDirectory("run")
    with first.claimed():
        Path("run/.lock").unlink()
        with pytest.raises(distrl.InputError, match="Another learner"), RunDirectory("run").claimed():
            pass
        first.recover()
        with RunDirectory("run").claimed():
            first.end({"status": "finished"})
    assert summary("run-recovered") and not Path("run/summary.json").exists()


def test_a_run_goes_on_in_place_if_its_lock_file_is_deleted_and_its_parent_cannot_be_written():
    story = """if True:
        from pathlib import Path
        from distrl.checkpoint.layout import is_claimed
        from distrl.checkpoint.directory import RunDirectory

        run = RunDirectory("top/volume")
        with run.claimed():
            for _ in range(2):
                Path("top/volume/.lock").unlink()
                run.recover()
                assert is_claimed(run.path) and not run.is_lost()
            run.end({"status": "finished"})
    """
    if not (os.geteuid() or shutil.which("setpriv")):
        pytest.skip("root needs setpriv to give up its right to write anywhere")
    Path("top/volume").mkdir(parents=True)
    Path("top").chmod(0o555)
    as_anyone = [] if os.geteuid() else ["setpriv", "--bounding-set=-all"]
    subprocess.run([*as_anyone, sys.executable, "-c", story], check=True)
    assert summary("top/volume") and os.listdir("top") == ["volume"]


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("refusal", [errno.ENOSYS, errno.EBADF, errno.ENOLCK], ids=errno.errorcode.get)
def test_a_directory_that_cannot_be_locked_is_held_by_its_lock_file(refusal, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    real = fcntl.flock

    def flock(file, operation):
        if refusal == errno.ENOSYS or stat.S_ISDIR(os.fstat(file).st_mode):
            raise OSError(refusal, os.strerror(refusal))
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    for _ in range(2):
        with (run := RunDirectory("run")).claimed():
            assert not run.is_lost()
            with pytest.raises(distrl.InputError, match="Another learner"), RunDirectory("run").claimed():
                pass


def recorded_steps(path):
    return open_dataset(str(path), {}, False, lambda share: None).steps


def test_a_recording_that_is_cut_short_goes_on_and_its_loss_is_reported():
    path, cut_at = Path("run/episodes.distrl"), []

    def story():
        for share in (0.0, 0.6):
            row = yield from next_save("run")
            yield from rows_until(lambda later, row=row: later["env_steps"] > row["env_steps"] + 1000)
            os.truncate(path, int(share * path.stat().st_size))
        cut_at.append(recorded_steps(path))
        row = yield
        # The four episodes that were cut do not go on, which leaves out up to 800 of these steps.
        yield from rows_until(lambda later: later["env_steps"] > row["env_steps"] + 2000)

    with pytest.raises(
        distrl.RunError, match=r"run/episodes.distrl lacks [\d,]+ bytes .* run itself is saved"
    ):
        train_through(story(), **DDPG, record=True, run_dir="run")
    assert recorded_steps(path) > cut_at[0] + 500


def test_a_deleted_recording_outside_the_run_is_written_again_but_over_no_other_file():
    path = Path("runs/logs.distrl")

    def story():
        yield from next_save("runs/run")
        delete("runs")
        for _ in range(2):
            yield from next_save("runs/run-recovered")
        assert recorded_steps(path)
        Path("other").write_text("another run's")
        Path("other").replace(path)

    run = train_through(story(), **DDPG, record=str(path), run_dir="runs/run")
    assert path.read_text() == "another run's"
    assert recorded_steps("runs/logs-recovered.distrl") >= run.summary["env_steps"]
