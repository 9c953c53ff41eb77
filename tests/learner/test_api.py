"""What only Python can give a run: a callback, and a callable as its environment."""

import functools
import json
import threading
from pathlib import Path

import gymnasium as gym
import pytest
import toy_envs
from commands import rows, summary

import distrl
from distrl.agent.policy import load_checkpoint
from distrl.checkpoint.directory import RunDirectory
from distrl.config.sources import gather
from distrl.core import script_code
from distrl.envs.script_envs import name_callable
from distrl.evaluation.environments import on_environment
from distrl.evaluation.episodes import evaluate, evaluate_game
from distrl.learner.api import with_named_env

SMALL = {"actors": 1, "compile": "eager", "ppo": {"rollout_length": 8, "epochs": 1}, "steps": 1280}
FIXTURES = Path(__file__).parents[1] / "fixtures"

SCRIPT = f"""
import os, sys
import gymnasium as gym, numpy as np
import distrl

print("started")
PAY, BALLAST = 3.0, np.zeros(100_000)  # more than a pipe holds

class Paying(gym.Wrapper):
    def __init__(self, render_mode=None):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=2))

    def step(self, action):
        if not os.path.exists("crashed"):
            open("crashed", "w").close()
            os._exit(7)
        observation, _, *rest = super().step(action)
        return observation, PAY + BALLAST[0], *rest

    metadata = {{"render_modes": []}}

gym.register("Paying-v0", entry_point="__main__:Paying")
run = distrl.train({SMALL}, env=lambda: gym.make("Paying-v0"), steps=128, eval_every=1)
print(run.dir)
"""


def test_a_callback_sees_the_rows_and_a_stop_or_an_error_leaves_a_run_that_resumes():
    keys, seen = {"env": functools.partial(gym.make, "CartPole-v1"), "run_dir": "run"}, []

    def stop_at_third(row):
        seen.append(row)
        return len(seen) == 3 or 1  # only True stops

    def fail(row):
        raise OSError("the user's own")

    run = distrl.train(SMALL, callback=stop_at_third, **keys)
    assert seen == rows("run") and len(seen) == 3
    assert run.summary["status"] == "stopped"
    assert RunDirectory("run").latest().progress.env_steps == seen[-1]["env_steps"]
    with pytest.raises(OSError, match="the user's own"):
        distrl.train(SMALL, callback=fail, **keys)
    assert summary("run")["status"] == "failed"
    assert RunDirectory("run").latest().progress.updates == 4
    # Once the callable has moved to a module, any process can go on with the run.
    assert distrl.train("run/config.yaml", env="CartPole-v1").summary["status"] == "finished"


@pytest.mark.slow
def test_a_guardless_scripts_own_environment_reaches_every_actor_and_no_file(commands):
    Path("script.py").write_text(SCRIPT)
    first = commands.python("script.py").ends_with(0)
    started, run_dir = first.out.split()
    assert started == "started" and run_dir.startswith("runs/lambda-ppo-")
    assert "Starting another" in first.err
    assert summary(run_dir)["mean_return"] == 6
    assert not any(b"Paying" in path.read_bytes() for path in Path(run_dir).rglob("*") if path.is_file())

    Path("script.py").write_text("# It has moved down a line.\n" + SCRIPT)
    assert commands.python("script.py").ends_with(0).out == first.out

    assert distrl.load_policy(run_dir).act([0, 0, 0, 0]) in (0, 1)
    with pytest.raises(distrl.InputError, match="--env my_env:make"):
        evaluate(load_checkpoint(run_dir, "latest"), 1, 0, False, None)
    shown = commands.run(
        "eval",
        run_dir,
        "--env",
        "CartPole-v1",
        "--max-steps",
        2,
        "--episodes",
        1,
        "--json",
        "--video",
        "clip.mp4",
    )
    assert json.loads(shown.out)["mean_return"] == 2 and Path("clip.mp4").exists()


def test_an_opponent_from_the_same_script_plays_on_the_stand_in():
    stored = load_checkpoint(FIXTURES / "run-format-4", "latest")
    object.__setattr__(stored, "config", stored.config.model_copy(update={"env": "__main__:Noughts"}))
    stored.write(Path("opponent"))
    with on_environment(stored, "distrl/TicTacToe-v0") as placed:
        assert evaluate_game(placed, "opponent", 2, 0, simulations=0).episodes == 2


def test_an_importable_callable_becomes_its_name_and_a_partials_keywords_become_env_args():
    make = functools.partial(toy_envs.Faulty, fault="raise", at=1)
    given, pickled_env = with_named_env(gather({"env": make}, {"env_args.at": 2}))
    assert (given.keys, pickled_env) == (
        {"env": "toy_envs:Faulty", "env_args": {"fault": "raise", "at": 2}},
        None,
    )
    assert name_callable(functools.partial(toy_envs.Faulty, at=(1, 2))).pickled_env  # JSON would give a list


def test_a_module_that_is_starting_the_run_is_not_imported_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("unguarded.py").write_text(
        "from distrl.envs.script_envs import name_callable\ndef make(): pass\nnamed = name_callable(make)\n"
    )
    import unguarded

    assert unguarded.named.name == "__main__:make"
    assert name_callable(unguarded.make).name == "unguarded:make"


def test_callables_of_one_name_are_told_apart_by_what_they_hold():
    def fingerprints(value):
        class Local(gym.Env):
            size = value

        makers = Local, lambda: gym.make(value), functools.partial(gym.make, value)
        return {name_callable(make).pickled_env.fingerprint for make in makers}

    assert fingerprints("a") == fingerprints("a")
    assert len(fingerprints("a") | fingerprints("b")) == 6


def test_mistakes_are_refused_before_anything_starts(monkeypatch):
    monkeypatch.setattr(script_code, "MAX_PICKLE_BYTES", 1 << 20)
    env, lock, data = gym.make("CartPole-v1"), threading.Lock(), bytes(2 << 20)
    for keys, message in (
        ({"env": env}, "instance of TimeLimit.*lambda"),
        ({"env": lambda: env}, "the same environment each time"),
        ({"env": lambda: lock}, "cannot be handed to the actors.*lock"),
        ({"env": lambda: data}, "2 MiB of data; the limit is 1 MiB"),
        ({"env": lambda: 3}, "returned int"),
        ({"env": lambda: env, "env_args": {"size": 3}}, "env_args do not fit"),
        ({"env": "CartPole-v1", "callback": lambda: None}, "one argument"),
        ({"env": "CartPole-v1", "callback": [print]}, "one argument"),
        ({"env": "CartPole-v1", "init_from": FIXTURES / "run-format-4-ppo"}, "spaces differ"),
    ):
        with pytest.raises(distrl.InputError, match=message):
            distrl.train(**keys)
    assert not list(Path().iterdir())
