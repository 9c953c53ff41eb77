import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import distrl
from distrl.checkpoint.directory import RunDirectory, checkpoint_at, require_checkpoint_name

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-format-4-ppo"


def at_step(checkpoint, step):
    return replace(checkpoint, progress=checkpoint.progress.model_copy(update={"env_steps": step}))


@pytest.fixture
def directory(tmp_path):
    directory = RunDirectory(shutil.copytree(FIXTURE, tmp_path / "run"))
    latest = directory.latest()
    directory.save_named("level-1.5", at_step(latest, 7))
    for step in (128, 256):
        directory.save_kept(at_step(latest, step))
    return directory


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("level-1.5", 7),
        (128, 128),
        ("2_56", 256),
        (1.28e2, 128),
        ("2.56e2", 256),
        (512, 512),
        ("saved-level-1.5.safetensors", 7),
    ],
)
def test_a_checkpoint_is_found_by_name_step_or_file(directory, name, step):
    found = directory.checkpoint(name)
    assert found.progress.env_steps == checkpoint_at(f"{directory.path}:{name}").progress.env_steps == step
    assert directory.checkpoint(found.path).path == RunDirectory(found.path).checkpoint().path == found.path


def test_each_multiple_that_a_batch_passed_names_its_checkpoint_and_a_deleted_one_is_not_replaced(directory):
    latest = directory.latest()
    latest = replace(latest, config=latest.config.model_copy(update={"keep_every": 50}))
    for version in (1, 2):
        latest.progress.version = version
        directory.save_kept(at_step(latest, 128 * version))
    found = [directory.checkpoint(step).progress.env_steps for step in (50, 100, 150, 200, 250)]
    assert found == [128, 128, 256, 256, 256]
    directory.checkpoint(128).path.unlink()
    for step in (100, 170):
        with pytest.raises(distrl.InputError, match="has no checkpoint"):
            directory.checkpoint(step)


def test_later_saves_leave_named_and_kept_checkpoints_alone(directory):
    for step in (10_000, 20_000, 30_000):
        directory.save(at_step(directory.latest(), step))
    assert directory.checkpoint("latest").progress.env_steps == 30_000
    assert (directory.saved_names(), directory.kept_steps()) == (["level-1.5"], [128, 256])


@pytest.mark.parametrize("name", ["level-2", 100, "", "a/b.safetensors", "\0", "x" * 5000, "9" * 5000, None])
def test_a_missing_checkpoint_is_refused_with_those_that_exist(directory, name):
    with pytest.raises(distrl.InputError, match=r"latest, best; the saved names level-1\.5; .* 128, 256\."):
        directory.checkpoint(name)


@pytest.mark.parametrize("name", ["best", "latest", "100", "1e4", "../x", "a/b", ".a", "", "a b", "a\n", 3])
def test_a_name_that_is_unsafe_or_means_something_else_is_refused(name):
    with pytest.raises(distrl.InputError, match="cannot be named"):
        require_checkpoint_name(name)
