"""Ids that a script or its imports register."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import distrl
from distrl.config.sources import gather
from distrl.core.errors import InputError
from distrl.envs.script_envs import name_callable
from distrl.envs.source import EnvSource
from distrl.learner.api import with_named_env

PACKAGE = """
import gymnasium
gymnasium.register("road-v0", "roads.envs:Told", max_episode_steps=2, kwargs={"lanes": (2, 3)})
"""
SCRIPT = """
import distrl, gymnasium, toy_envs

class Own(toy_envs.Faulty):
    pass

gymnasium.register("Own-v0", "__main__:Own", max_episode_steps=4)
print(distrl.train(env="Own-v0", steps=1, actors=1, run_dir="run", compile="eager").summary["mean_return"])
"""


@pytest.fixture
def own_registry():
    before = dict(gym.registry)
    yield
    gym.registry.clear()
    gym.registry.update(before)


@pytest.mark.slow
def test_an_id_that_an_import_registers_reaches_workers_and_eval_with_exact_arguments(
    commands, own_registry, monkeypatch, tmp_path
):
    Path("roads").mkdir()
    Path("roads/__init__.py").write_text(PACKAGE)
    Path("roads/envs.py").write_text("from untidy_envs import Told\n")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("roads")
    given = {"costs": {0: 1.0}, "map": np.eye(2, dtype=bool)}
    keys = {"steps": 1, "actors": 1, "env_workers": 1, "compile": "eager", "ppo": {"batch_size": 64}}
    assert distrl.train(env="road-v0", env_args=given, run_dir="run", **keys).summary["mean_return"] == 2
    assert json.loads(commands.run("eval", "run", "--json").out)["mean_return"] == 2
    assert "has reached its steps" in commands.run("train", "run/config.yaml").err
    told = [path.read_text() for path in Path().glob("told-*")]
    assert len(told) >= 5 and set(told) == {repr({"lanes": (2, 3), **given})}


@pytest.mark.slow
def test_an_id_whose_class_is_in_the_script_trains_and_says_how_to_evaluate_it(commands):
    Path("script.py").write_text(SCRIPT)
    assert commands.python("script.py").ends_with(0).out == "4.0\n"
    with pytest.raises(InputError, match="--env my_env:Own-v0"):
        EnvSource("__main__:Own-v0", {})


def test_only_a_registration_that_differs_from_gymnasiums_own_is_carried(own_registry):
    def named():
        return with_named_env(gather(None, {"env": "CartPole-v1"}))[0].keys

    assert named() == {"env": "CartPole-v1"}
    original = gym.registry.pop("CartPole-v1")
    gym.register("CartPole-v1", original.entry_point, max_episode_steps=3)
    carried = named()["env_args"]
    gym.registry["CartPole-v1"] = original
    assert EnvSource("CartPole-v1", carried).single().spec.max_episode_steps == 3
    assert EnvSource("Acrobot-v1", carried).single().spec.max_episode_steps == 500


def test_a_fingerprint_is_the_same_in_a_new_process_with_no_source_file_and_follows_edits(
    commands, monkeypatch
):
    script = (
        "import gymnasium\nfrom distrl.envs.script_envs import name_callable\n"
        "MOVES = {'up', 'down', 'left', 'right'}\n"
        "class Maze(gymnasium.Env):\n    def step(self, action): return len(MOVES) + 1\n"
        "print(name_callable(Maze).pickled_env.fingerprint)"
    )

    def fingerprint(code, hash_seed):
        monkeypatch.setenv("PYTHONHASHSEED", str(hash_seed))
        return commands.python("-c", code).ends_with(0).out

    first = fingerprint(script, 1)
    assert fingerprint(f"\n\n{script}", 2) == first
    assert first not in {fingerprint(script.replace(*edit), 1) for edit in [("+ 1", "- 1"), ("up", "on")]}


def test_a_callable_that_pickles_is_accepted_even_if_its_data_cannot_be_printed():
    class Cell:
        def __repr__(self):
            raise AttributeError

    cells = {Cell()}
    first, second = name_callable(lambda: cells), name_callable(lambda: len(cells))
    assert first.pickled_env.fingerprint != second.pickled_env.fingerprint
