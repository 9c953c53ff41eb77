import os
import shutil
from pathlib import Path

import pytest
from storage import SMALL, contents

import distrl
from distrl.agent.resolution import Request
from distrl.config import yaml_text
from distrl.config.sources import gather

TINY = SMALL | {"env": "CartPole-v1", "envs_per_actor": 1, "ppo.rollout_length": 16, "compile": "eager"}


def test_a_moved_run_resumes_its_own_recording_and_not_the_one_at_its_old_path():
    keys = TINY | {"record": "./runs/a/episodes.distrl"}
    distrl.train(**keys, run_dir="runs/a", steps=64)
    Path("runs/a").rename("runs/kept")
    shutil.copytree("runs/kept", "runs/a")
    other, size = contents("runs/a"), os.path.getsize("runs/kept/episodes.distrl")

    with pytest.raises(distrl.InputError, match=r"Set record=runs.kept.episodes\.distrl"):
        distrl.train(**keys, run_dir="runs/kept", steps=128)
    distrl.train("runs/kept/config.yaml", steps=128)

    assert contents("runs/a") == other
    assert os.path.getsize("runs/kept/episodes.distrl") > size


@pytest.mark.parametrize(
    ("run_dir", "record", "overrides", "expected"),
    [
        ("a", "./a/logs/e", {}, "../kept/logs/e"),
        ("a", "{here}/a/e", {}, "../kept/e"),
        ("{here}/a", "a/e", {}, "../kept/e"),
        ("a", "link/e", {}, "../kept/e"),
        ("a", "a/e", {"run_dir": "b"}, "b/e"),
        ("a", "a/e", {"record": "a/e"}, "a/e"),
        ("a", "ab/e", {}, "ab/e"),
        ("a", "a/../e", {}, "a/../e"),
    ],
)
def test_only_a_stored_path_inside_the_run_follows_it(run_dir, record, overrides, expected, tmp_path):
    Path("link").symlink_to("a")
    paths = {"run_dir": run_dir.format(here=tmp_path), "record": record.format(here=tmp_path)}
    config = Request(gather({"env": "CartPole-v1"}, paths)).new_run
    Path("kept/checkpoints").mkdir(parents=True)
    Path(f"kept/checkpoints/step-{0:016}.safetensors").touch()
    Path("kept/config.yaml").write_text(yaml_text.dump(config.plain()))
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    assert Path(gather("../kept/config.yaml", overrides).keys["record"]) == Path(expected)
