import contextlib
import signal
from pathlib import Path

import psutil
import pytest
from commands import free_port, is_gone, rows, summary, wait_until
from steered_envs import UNRESETTABLE

import distrl
from distrl.checkpoint.directory import RunDirectory
from distrl.learner.live_run import _of_current_task

SMALL = {"network": {"hidden": [4]}, "compile": "eager", "learner_threads": 1, "actors": 1, "run_dir": "run"}
SMALL |= {"envs_per_actor": 4, "ppo": {"rollout_length": 32, "epochs": 1}, "tensorboard": False}
SMALL |= {"env": "steered_envs:Stairs"}


@pytest.mark.slow
def test_calls_reach_late_actors_evaluations_and_a_run_that_resumes_after_a_kill(commands):
    address, others = f"tcp://127.0.0.1:{free_port()}", set(psutil.Process().children())
    keys = SMALL | {"eval_every": 2000, "eval_episodes": 2, "wrappers": ["gymnasium:Wrapper"]}
    with distrl.start(keys, steps=1e9, listen=address) as run:
        (learner,) = set(psutil.Process().children()) - others
        (local_actor,) = learner.children()
        for method, by, message in (
            ("clim", 1, "no method 'clim'. Did you mean 'climb'"),
            ("climb", -1, "only upwards"),
            ("climb", UNRESETTABLE, "too high to start"),
        ):
            with pytest.raises(distrl.RunError, match=message):
                run.call(method, by)
        wait_until(lambda: len(rows("run")) > 1)  # so that the loop is behind, with rows that say 1.0
        for row in run:
            if (row["success_rate"] or 0) > 0.8:
                assert run.call("climb", by=2)
                commands.start("actor", "--learner", address)
            elif row["success_rate"] is not None:
                assert row["mean_return"] == 2
                if row["actors_connected"] == 2 and row.get("eval_return") == 2:
                    break
        assert run.calls == [("climb", (), {"by": 2})]
        run.save("level-2")
        assert run.policy().act([0.0]) in (0, 1)
        with contextlib.chdir("run"):
            assert distrl.evaluate(run, checkpoint="level-2", episodes=1)["mean_return"] == 2
        run.call("climb")
        learner.kill()
        with pytest.raises(distrl.RunError, match="killed by SIGKILL"):
            run.wait()
    wait_until(lambda: is_gone(local_actor))
    assert RunDirectory("run").checkpoint("level-2").progress.calls.count == 1
    resumed = distrl.train(keys, steps=RunDirectory("run").latest().progress.env_steps + 600)
    assert resumed.summary["mean_return"] == resumed.summary["eval_return"] == 3
    assert RunDirectory("run").best().progress.calls.count == 2


SCRIPT = f"""
import distrl, steered_envs, time

class Own(steered_envs.Stairs):
    pass

run = distrl.start({SMALL}, env=Own, steps=1e9, checkpoint_seconds=1000)
next(run)
print("training", flush=True)
time.sleep(1000)
"""


@pytest.mark.slow
def test_a_run_is_saved_and_leaves_no_process_when_its_program_is_ended(commands):
    Path("script.py").write_text(SCRIPT)
    script = commands.python("script.py")
    wait_until(lambda: script.out or script.poll())
    children = psutil.Process(script.pid).children(recursive=True)
    script.terminate()
    script.ends_with(-signal.SIGTERM)
    assert len(children) == 2
    assert all(map(is_gone, children))
    assert summary("run")["status"] == "interrupted"
    assert RunDirectory("run").latest().progress.env_steps == summary("run")["env_steps"] > 0


@pytest.mark.slow
def test_start_itself_refuses_a_bad_config_and_leaves_the_signals_as_they_were():
    with pytest.raises(distrl.InputError, match="Did you mean 'steps'"):
        distrl.start(SMALL, stepz=1)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("calls", "measured"), [(1, 1), (2, 1), (2, 2)])
def test_a_row_shows_only_figures_from_after_the_last_call(calls, measured):
    row = {"env_steps": 5, "success_rate": 1.0, "env_final_info/score": 1.0, "eval_return": 1.0}
    row = _of_current_task(row, calls, measured, 2)
    assert row["env_steps"] == 5
    assert row["success_rate"] == row["env_final_info/score"] == (1.0 if measured == 2 else None)
    assert ("eval_return" in row) == (calls == 2)
