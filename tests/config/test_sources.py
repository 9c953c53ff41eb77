import os
import shutil
from pathlib import Path

import pytest
from storage import SMALL, contents

import distrl
from distrl.agent.resolution import Request
from distrl.config import yaml_text
from distrl.config.sources import from_command_line, gather, presets
from distrl.config.validation import validate
from distrl.core.errors import InputError

TINY = SMALL | {"env": "CartPole-v1", "envs_per_actor": 1, "ppo.rollout_length": 16, "compile": "eager"}
CLEAN = "# café\nenv: CartPole-v1\nsteps: 1e6\nppo:\n  learning_rate: 3e-4\n"
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 10}]}}\n" for n in range(10))


def read(tmp_path, data):
    (tmp_path / "mine.yaml").write_bytes(data)
    return validate(from_command_line(["mine.yaml"]))


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        CLEAN.replace("\n", "\r\n").encode(),
        f"```yaml\n{CLEAN}```\n".replace("\n", "\r\n").encode(),
        f"{CLEAN}\tepochs: 2\nnetwork:\n\tmemory: 0\n".encode(),
        CLEAN.replace(" ", "\xa0").encode(),
        f"---\n{CLEAN}network:\n  # hidden: [3]\n---\n".encode(),
        CLEAN.replace("1e6", "1_000_000").replace("ppo:\n  ", "ppo.").encode(),
        CLEAN.replace("1e6", '"1e6"').replace("3e-4", "'3E-4'").encode(),
        b'{"env": "CartPole-v1", "steps": 1000000.0, "ppo": {"learning_rate": 0.0003}}',
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, data):
    config = read(tmp_path, data)
    assert (config.env, config.steps, config.ppo.learning_rate.start) == ("CartPole-v1", 1_000_000, 0.0003)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"env: A\nsteps: 1\nsteps: 2\n", "mine.yaml, line 3 .* 'steps' is given twice"),
        (b"env_args:\n  a:\n\tb: 2\n", "line 3 .* not tabs"),
        (b"env: !!python/object/apply:os.getcwd []\n", "line 1 is not valid YAML"),
        (b"env: &loop [*loop]\n", "32 levels"),
        (b"a: &a {x: 1}\nb: {<<: *a, y: 1, y: 2}\n", "line 2 .* 'y' is given twice"),
        (b"env: !!bool maybe\n", "is not valid YAML"),
        (b"%YAML 1.3\n---\nenv: A\n", "is not valid YAML"),
        pytest.param(MERGES.encode(), "more than 100,000 values", id="merges"),
        (b"```yaml\nenv: A\n", "line 1 .* backticks"),
        (b"env=CartPole-v1\n", "key: value"),
        (b"ppo.epochs: 3\nppo: {epochs: 7}\n", "'ppo.epochs' is given twice"),
        (b"", "env is missing"),
        pytest.param(b"#" * (2 << 20), "larger than 1 MiB", id="huge"),
    ],
)
def test_an_unreadable_file_is_refused_with_its_place(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data)


def test_overrides_merge_into_a_preset_and_keep_text_as_text():
    given = from_command_line(["ppo-cartpole", "ppo.epochs=3", "run_dir=007", "env_args.day=2026-01-02"])
    config = validate(given)
    assert (config.ppo.epochs, config.stop_return, config.run_dir) == (3, 475, "007")
    assert config.env_args == {"day": "2026-01-02"}


@pytest.mark.parametrize("head", ["", "version: 1\n", "%YAML 1.2\n---\n"])
def test_values_that_differ_between_versions_of_yaml_have_one_meaning(head):
    text = "x: [yes, no, on, Off, y, n, 010, 1_000, 1e3, 1:30, 0x10, 0o7, 2026-01-02, =]"
    expected = [True, False, True, False, "y", "n", 10, 1000, 1000, "1:30", "0x10", "0o7", "2026-01-02", "="]
    assert repr(yaml_text.parse(head + text, "test")["x"]) == repr(expected)


def test_what_is_written_reads_back_the_same():
    values = {
        "a": [1e-5, 1e22, 3, 2.0, -0.5, None, True],
        "b": ["1e6", "no", "010", "1_0", "", "é: #", {"?": ":a"}],
    }
    assert repr(yaml_text.parse(yaml_text.dump(values), "test")) == repr(values)


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid(name):
    own_env = ["env=my_robot:make"] if name == "ppo-locomotion" else []  # it is for the user's simulator
    assert validate(from_command_line([name, *own_env])).env


@pytest.mark.slow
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
