"""A run is resumed only by the code, the data and the `init_from` that it was made from."""

import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import distrl
from distrl.agent.code_digest import module_digests
from distrl.agent.data_digest import DataFiles, data_digest
from distrl.agent.resolution import Request
from distrl.checkpoint.directory import RunDirectory
from distrl.cli.grid import choose_grid_directory
from distrl.config.grid import plan
from distrl.config.schema import Config
from distrl.config.sources import from_command_line, gather
from distrl.core.script_code import using
from distrl.learner.api import with_named_env
from distrl.learner.resuming import new_start, preview_start
from distrl.report.groups import group_seeds
from distrl.report.runs import read_runs

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"actors": 1, "compile": "eager", "ppo": {"rollout_length": 8, "epochs": 1}, "steps": 1}
ENV = '''
"""A till."""
import gymnasium as gym
from .prices import PRICE as PAY

STEPS = 100

class Till(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        """Pays."""
        return 0, 1 * PAY, True, False, {}

def main():
    print(STEPS)

gym.register("Till-v0", entry_point="shop.till:Till", max_episode_steps=5)

if __name__ == "__main__":
    main()
'''


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python misses an edit in the same second
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("shop").mkdir()
    Path("shop/till.py").write_text(ENV)
    Path("shop/prices.py").write_text("PRICE = 3.0\n")
    yield __import__("shop.till").till
    del gym.registry["Till-v0"]
    for name in ("shop", "shop.till", "shop.prices"):
        del sys.modules[name]


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def request(**keys):
    given, pickled_env = with_named_env(gather(None, keys))
    with using(pickled_env):
        return Request(given)


def test_an_edited_reward_starts_a_new_run_and_with_a_run_dir_the_user_chooses(shop):
    first = distrl.train(SMALL, env=shop.Till)
    edit("shop/prices.py", "3.0", "5.0")
    second = distrl.train(SMALL, env=shop.Till)
    assert (first.summary["mean_return"], second.summary["mean_return"]) == (3, 5)
    assert distrl.train(SMALL, env=shop.Till) == second
    assert len(group_seeds(read_runs(["runs"]))) == 2
    with pytest.raises(distrl.InputError, match=r"code of its environment.*resume_changed=true"):
        distrl.train(first.dir / "config.yaml")
    edit("shop/prices.py", "5.0", "3.0")
    assert distrl.train(SMALL, env=shop.Till) == first

    edit("shop/prices.py", "3.0", "7.0")
    went_on = distrl.train(first.dir / "config.yaml", steps=1000, resume_changed=True)
    assert went_on.summary["mean_return"] == 7
    assert distrl.train(SMALL, env=shop.Till, steps=1000) == went_on
    assert "resume_changed" not in (first.dir / "config.yaml").read_text()

    grid = plan(["env=shop.till:Till", "seed=0,1"])
    shutil.copytree(second.dir, grid.directory / "seed=0")
    assert choose_grid_directory(grid).cells[1].given.keys["run_dir"] == f"{grid.directory}-2/seed=1"
    edit("shop/prices.py", "7.0", "5.0")
    assert choose_grid_directory(grid) == grid


@pytest.mark.parametrize("form", ["name", "id", "registered", "lambda", "lambda with an id"])
def test_only_an_edit_that_the_environment_runs_changes_the_digest(shop, form):
    till = shop.Till
    env = {
        "name": "shop.till:Till",
        "id": "shop.till:Till-v0",
        "registered": "Till-v0",
        "lambda": lambda: till(),
        "lambda with an id": lambda: gym.make("Till-v0"),
    }[form]
    digests = [request(env=env).code_digest]
    for old, new in (
        ("Pays.", "Gives."),
        ("1 * PAY", "(1*PAY  # so\n)"),
        ("100", "200"),
        ("    main()", "    pass"),
    ):
        edit("shop/till.py", old, new)
    assert request(env=env).code_digest == digests[0]
    for path, old, new in (
        ("till", "1*PAY", "2*PAY"),
        ("prices", "3.0", "4.0"),
        ("till", "steps=5", "steps=6"),
    ):
        edit(f"shop/{path}.py", old, new)
        digests.append(request(env=env).code_digest)
    assert len(set(digests)) == 4


def test_the_digest_is_the_same_on_a_host_with_other_paths(shop, commands):
    shutil.copytree("shop", "elsewhere/shop")
    Path("shop/prices.py").rename("kept.py")
    script = (
        "import os, sys; os.chdir('elsewhere'); sys.path.remove('')\n"
        "from distrl.agent.resolution import Request\nfrom distrl.config.sources import from_command_line\n"
        "print(Request(from_command_line(['env=shop.till:Till'])).code_digest)"
    )
    there = commands.python("-c", script).ends_with(0).out.strip()
    Path("kept.py").rename("shop/prices.py")
    assert there == request(env="shop.till:Till").code_digest


@pytest.mark.slow
def test_an_actor_that_starts_after_an_edit_is_refused_and_the_run_keeps_its_work(shop, monkeypatch):
    monkeypatch.setattr("distrl.actor.launcher.MAX_CRASHES", 2)

    def edit_and_kill(row):
        if "3.0" in Path("shop/prices.py").read_text():
            edit("shop/prices.py", "3.0", "5.0")
            for child in psutil.Process().children():
                if "distrl.actor.process" in (child.as_dict(["cmdline"])["cmdline"] or ()):
                    child.kill()

    with pytest.raises(distrl.RunError, match=r"'shop\.prices' has other code here"):
        distrl.train(SMALL, env=shop.Till, steps=10**7, run_dir="run", callback=edit_and_kill)
    saved = RunDirectory("run").latest().progress
    assert (saved.mean_return, saved.updates > 0) == (3, True)


def test_an_actor_may_have_the_code_installed_elsewhere_with_other_comments_and_unused_parts(shop, commands):
    learners = module_digests(request(env="shop.till:Till").new_run)
    assert {one.module for one in learners} == {"shop.till", "shop.prices"}
    shutil.move("shop", "site-packages/shop")
    edit("site-packages/shop/till.py", "STEPS = 100", "def unused(): ...  # so")
    script = (
        "import sys; sys.path.append('site-packages')\n"
        "from distrl.agent.code_digest import require_same_code\n"
        f"require_same_code({list(map(tuple, learners))})"
    )
    commands.python("-c", script).ends_with(0)


def test_an_edited_data_file_starts_a_new_run_and_files_that_the_environment_writes_do_not():
    logs = {"at_start": "a.log", "at_step": "b.log", "at_close": "c.log"}
    for name in ("pay", *logs.values()):
        Path(name).write_text("1")
    keys = {"env": "uneven_envs:Ledger", "env_args": {"pay": Path("pay"), **logs}}
    first = distrl.train(SMALL, **keys)
    assert list(RunDirectory(first.dir).latest().progress.data_digests) == ["pay"]
    assert distrl.train(SMALL, **keys) == first
    Path("pay").write_text("-100")
    assert distrl.train(SMALL, **keys).summary["mean_return"] == -100
    assert len(group_seeds(read_runs(["runs"]))) == 2
    with pytest.raises(distrl.InputError, match="pay, which its arguments name, has changed"):
        distrl.train(first.dir / "config.yaml")


@pytest.mark.parametrize("is_written_at_start", [False, True])
def test_data_is_still_followed_in_a_directory_that_the_environment_writes_to(is_written_at_start):
    Path("data").mkdir()
    Path("data/pay").write_text("1")
    os.utime("data/pay", (0, 0))
    started, config = time.monotonic() - 1, Config(env="CartPole-v1", env_args={"data": "data"})
    if is_written_at_start:
        Path("data/cache").touch()
    files = DataFiles(config, started, None)
    Path("data/cache").write_text("made")
    assert files.digests() == {"data/pay": data_digest("data/pay")}


def test_a_directory_of_data_is_digested_by_samples_however_large_it_is():
    Path("data/inner").mkdir(parents=True)
    with Path("data/inner/large").open("wb", buffering=0) as file:
        file.truncate(1 << 30)  # takes no room
        before = data_digest("data")
        Path("data/.hidden").touch()
        assert data_digest("data") == before
        file.write(b"1")
    assert data_digest("data") not in (None, before)


def test_a_changed_closure_is_refused_in_the_same_run_dir():
    def asked(limit):
        return request(env=lambda: gym.make("Pendulum-v1", max_episode_steps=limit), run_dir="run")

    stored = RunDirectory(FIXTURES / "run-format-4-masks").latest()
    assert not asked(5).changes(stored)  # it has stored no digest
    stored.progress.code_digest = asked(5).code_digest
    assert (len(asked(5).changes(stored)), len(asked(6).changes(stored))) == (0, 1)


def test_other_weights_under_the_same_init_from_make_another_run():
    shutil.copytree(FIXTURES / "run-format-4-masks", "old")
    keys = {"env": "Taxi-v4", "init_from": "old"}
    first = new_start(request(**keys))
    Path(run_dir := first.config.run_dir).mkdir(parents=True)
    RunDirectory(run_dir).save(first.stored)
    assert request(**keys).run_dir == run_dir

    old = RunDirectory("old").latest()
    other = replace(old, policy={name: array + 1 for name, array in old.policy.items()})
    RunDirectory("old").save(other)
    assert request(**keys).run_dir == f"{run_dir}-2"
    with pytest.raises(distrl.InputError, match="init_from=old now holds other weights"):
        preview_start(request(**keys, run_dir=run_dir))

    other.progress.env_steps += 1  # it has trained on, so a restart resumes until the new run has finished
    RunDirectory("old").save(other)
    assert request(**keys).run_dir == run_dir
    first.stored.progress.env_steps = first.config.steps
    RunDirectory(run_dir).save(first.stored)
    assert request(**keys).run_dir == f"{run_dir}-2"


def test_a_projects_config_beside_its_own_checkpoints_folder_is_an_ordinary_config():
    Path("checkpoints").mkdir()
    Path("checkpoints/step-100.safetensors").touch()
    Path("config.yaml").write_text("env: CartPole-v1\n")
    assert preview_start(Request(from_command_line(["config.yaml"]))).config.run_dir.startswith(
        "runs/CartPole"
    )
