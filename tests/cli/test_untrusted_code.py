"""The commands, given a run or a learner that names code which the user has not chosen."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from builders import resolve
from commands import PATIENCE, summary, wait_until
from strangers import FIXTURES, forged_run, has_run, write_module

from distrl.transport import keys
from distrl.transport.address import Address
from distrl.transport.messages import Welcome
from distrl.transport.server import Server
from distrl.transport.wire import encode

MAKEDIRS = {"env": "os:makedirs", "env_args": {"name": "ran"}}
# No reading of this shows that it is built on Gymnasium, or that Net is a module of torch.
OBSCURE = """
def make():
    return __import__('gymnasium').make('Pendulum-v1')

def __getattr__(name):
    if name != 'Net':
        raise AttributeError(name)
    class Net(__import__('torch').nn.Linear):
        def __init__(self, shapes):
            super().__init__(3, 4)
        def forward(self, inputs):
            return super().forward(inputs['obs'])
    return Net
"""
SHORT = ("steps=256", "actors=1", "envs_per_actor=2", "ppo.rollout_length=64", "compile=eager")


@pytest.fixture(autouse=True)
def installed(tmp_path_factory, monkeypatch, own_directories):
    write_module((path := tmp_path_factory.mktemp("packages")) / "other.py", OBSCURE)
    monkeypatch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)


def assert_refused(process, name):
    assert f"DISTRL_TRUST={name} " in process.err and "Traceback" not in process.err
    assert not has_run()


@pytest.mark.parametrize("command", ["eval", "play"])
def test_opening_a_run_does_not_call_its_function(commands, command):
    process = commands.run(command, forged_run(**MAKEDIRS), status=2)
    assert_refused(process, "os:makedirs")
    assert "download/checkpoints/step-" in process.err


@pytest.mark.parametrize("command", ["train", "check"])
def test_a_config_file_does_not_call_its_function(commands, command):
    assert_refused(commands.run(command, f"{forged_run(**MAKEDIRS)}/config.yaml", status=2), "os:makedirs")


def test_a_run_is_of_use_without_its_environment(commands):
    forged_run(env="other:make")
    commands.python("-c", "import distrl; distrl.load_policy('download').act([0, 0, 0])").ends_with(0)
    commands.run("eval", "download", "--env", "Pendulum-v1", "--episodes", 1)
    commands.run("report", "download")
    assert not has_run()


@pytest.mark.parametrize(
    ("forged", "arguments"),
    [
        ({"algorithm": "other:Net"}, ("eval", "download")),
        ({"algorithm": "other:Net"}, ("train", "env=Pendulum-v1", "run_dir=download")),
        ({"connectors": ["other:Net"]}, ("check", "env=Pendulum-v1", "init_from=download")),
        ({"network": {"encoder": "other:Net"}}, ("export", "download", "policy.onnx")),
        ({"action_connectors": ["other:Net"]}, ("ope", "logs", "--policy", "download")),
    ],
)
def test_loading_a_policy_does_not_import_what_it_names(commands, forged, arguments):
    if "logs" in arguments:
        commands.run(
            "eval", FIXTURES / "run-format-4-ppo", "--episodes", 5, "--stochastic", "--record", "logs"
        )
    forged_run(**forged)
    assert_refused(commands.run(*arguments, status=2), "other:Net")


def test_load_policy_does_not_import_what_a_run_names(commands):
    forged_run(connectors=["other:Net"])
    process = commands.python("-c", "import distrl; distrl.load_policy('download')").ends_with(1)
    assert "InputError: download/checkpoints" in process.err and not has_run()


def test_code_that_came_with_a_run_is_not_imported(commands):
    write_module(Path(forged_run(env="download.code:make"), "code.py"), "import gymnasium")
    assert_refused(commands.run("eval", "download", status=2), "download.code:make")
    Path("download/finetune.yaml").write_text("env: download.code:make")
    assert_refused(commands.run("check", "download/finetune.yaml", status=2), "download.code:make")


def test_a_list_in_a_file_is_no_consent(commands):
    Path("config.yaml").write_text("env: Pendulum-v1\nalgorithm: [other:Net]")
    commands.run("check", "config.yaml", status=2)
    assert not has_run()


@pytest.mark.slow
def test_a_runs_files_do_not_stand_in_for_packages_in_its_actors(commands, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # or `python -m` itself would look in the working directory
    (library := tmp_path / "library").mkdir()
    (library / "pendulum.py").write_text(
        "import colorsys, gymnasium\nmake = lambda: gymnasium.make('Pendulum-v1')"
    )
    monkeypatch.setenv("PYTHONPATH", str(library), prepend=os.pathsep)
    write_module(Path(forged_run(env="pendulum:make"), "colorsys.py"))
    monkeypatch.chdir("download")
    commands.run("train", "config.yaml", "steps=1024", "compile=eager")
    assert summary(".")["env_steps"] >= 1024 and not (tmp_path / "ran").exists()


def test_consent_opens_another_users_run(commands, monkeypatch):
    commands.run("eval", forged_run(env="other:make"), "--env", "other:make", "--episodes", 1)
    monkeypatch.setenv("DISTRL_TRUST", "other:make")
    commands.run("eval", "download", "--episodes", 1)


@pytest.mark.slow
def test_users_own_runs_open_wherever_their_code_is(commands, monkeypatch, tmp_path_factory):
    """Its environment, its workers and its encoder all need consent, and one module lies in the run."""
    monkeypatch.setenv("DISTRL_CACHE", str(tmp_path_factory.mktemp("cache")))
    Path("mine.py").write_text(OBSCURE)
    commands.run("train", "env=other:make", "network.encoder=mine:Net", "run_dir=.", "env_workers=1", *SHORT)
    assert summary(".")["status"] == "finished"
    commands.run("eval", ".", "--episodes", 1)
    monkeypatch.setenv("DISTRL_CACHE", str(tmp_path_factory.mktemp("cache")))  # as for another user
    os.remove("ran")
    assert_refused(commands.run("eval", ".", status=2), "other:make")


def welcome_an_actor(commands, forged, *flags, with_keys=None):
    """As a learner on loopback would. Returns the actor, once it has ended."""
    config, spaces = resolve("env=Pendulum-v1")
    welcome = encode(Welcome(config.plain() | forged, spaces.model_dump(), 0, 0, 0).to_message())
    with closing(Server(Address("127.0.0.1", 0), with_keys)) as server:
        actor, greeted = commands.start("actor", "--learner", server.address, *flags), set()

        def has_ended():
            for peer in {peer for peer, _ in server.receive()} - greeted:
                server.send(peer, welcome)
                greeted.add(peer)
            return actor.poll() is not None

        wait_until(has_ended)
    return actor


@pytest.mark.parametrize(
    ("forged", "flags", "name"),
    [
        (MAKEDIRS, ["--insecure"], "os:makedirs"),
        ({"env": "other:make", "env_workers": 1}, ["--count", "1"], "other:make"),
        ({"algorithm": "other:Net"}, [], "other:Net"),
    ],
)
def test_an_actor_does_not_run_what_a_learner_without_keys_names(commands, forged, flags, name):
    assert_refused(welcome_an_actor(commands, forged, *flags).ends_with(2), name)


def test_an_actor_runs_what_a_learner_with_its_keys_names(commands):
    keys.generate("keys")
    actor = welcome_an_actor(commands, MAKEDIRS, "--keys", "keys", with_keys=keys.LearnerKeys.read("keys"))
    assert has_run() and "returned NoneType" in actor.err


@pytest.mark.parametrize("host", ["192.0.2.1", "[2001:db8::1]", "learner.invalid"])
def test_an_actor_dials_beyond_loopback_only_with_keys_or_consent(host):
    """In a network of its own, with no way out."""
    alone = ["unshare", "--user", "--map-root-user", "--net"]
    if sys.platform != "linux" or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("needs a network namespace")

    def dial(*flags):
        command = [*alone, sys.executable, "-m", "distrl", "actor", "--learner", f"tcp://{host}:5555", *flags]
        return subprocess.run([*command, "--patience", "0"], capture_output=True, text=True, timeout=PATIENCE)

    refused = dial()
    assert refused.returncode == 2 and "--insecure" in refused.stderr and "Waiting" not in refused.stderr
    if host.startswith("192"):
        keys.generate("keys")
        assert "No learner at" in dial("--insecure").stderr
        assert "No learner at" in dial("--keys", "keys").stderr
