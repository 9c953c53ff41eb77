"""The built image in a real container engine. `make test-image` runs these tests; elsewhere they skip."""

import json
import os
import secrets
import shlex
import subprocess

import pytest
from commands import PATIENCE, summary, wait_until
from programs import ROOT

IMAGE = os.environ.get("TESTED_IMAGE")
pytestmark = pytest.mark.skipif(not IMAGE, reason="needs a container engine; run `make test-image`")

SHORT_TRAINING = ("distrl", "train", "ppo-cartpole", "steps=2000", "actors=1", "compile=native")
GET = """
import contextlib, sys, urllib.request
with contextlib.suppress(OSError):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    print(200, opener.open("http://127.0.0.1:9100" + sys.argv[1], timeout=10).read().decode())
"""


def call(variable, *arguments, status=0):
    command = [*shlex.split(os.environ[variable]), *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def docker(*arguments, status=0):
    return call("DOCKER", *arguments, status=status)


def run_alone(*arguments, status=0):
    return docker("run", "--rm", "--network=none", *arguments, status=status)


def get(container, path):
    """Empty unless the answer is 200."""
    return docker("exec", container, "python", "-c", GET, path).stdout


def metric(container, name):
    lines = get(container, "/metrics").splitlines()
    return next((float(line.split()[1]) for line in lines if line.startswith(f"{name} ")), 0)


def exit_status(container):
    return int(docker("wait", container).stdout)


@pytest.fixture
def compose(own_code, short_run, monkeypatch):
    """Calls Compose on a project of its own, whose image is the manual's with an added environment."""
    name = f"distrl-test-{secrets.token_hex(4)}"
    docker("build", f"--build-arg=BASE={IMAGE}", f"--tag={name}", own_code)
    short_run.write_text(json.dumps(json.loads(short_run.read_text()) | {"compile": "native"}))
    short_run.chmod(0o644)
    for variable, value in {"IMAGE": name, "ACTORS": "2", "RUN_CONFIG": str(short_run)}.items():
        monkeypatch.setenv(variable, value)

    def on_project(*arguments):
        place = f"--project-name={name}", f"--file={ROOT / 'deploy/compose.yaml'}"
        return call("COMPOSE", *place, *arguments).stdout

    yield on_project
    print(on_project("logs"))
    on_project("down", "--volumes")
    docker("rmi", "--no-prune", name)


def test_a_learner_and_its_actors_train_with_keys_save_when_stopped_and_resume(compose, tmp_path):
    def start():
        compose("up", "--detach", "learner", "actor")
        return [compose("ps", "--quiet", service).split() for service in ("learner", "actor")]

    (learner,), actors = start()
    wait_until(lambda: metric(learner, "distrl_trained_steps_total"))
    assert metric(learner, "distrl_native_step") == 1
    assert len(actors) == 2
    for container in (learner, *actors):
        wait_until(lambda one=container: get(one, "/healthz") and get(one, "/readyz"))
        assert docker("exec", container, "id", "-u").stdout == "10001\n"
        assert "Read-only" in docker("exec", container, "touch", "/x", status=1).stderr
        assert docker("port", container).stdout == ""
    assert docker("exec", actors[0], "ls", "/keys").stdout.split() == ["actor.secret", "learner.public"]
    stranger = "distrl keygen /tmp/other && cp /keys/learner.public /tmp/other && distrl actor "
    stranger += "--learner=tcp://learner:5555 --keys=/tmp/other"
    assert "actors.public" in docker("exec", actors[0], "sh", "-c", stranger, status=2).stderr

    compose("stop")
    assert [exit_status(container) for container in (learner, *actors)] == [143] * 3
    compose("cp", "learner:/data/run", tmp_path / "stopped")
    saved = summary(tmp_path / "stopped")["env_steps"]
    assert 0 < saved < 3000

    compose("down")  # only the volumes are left
    (learner,), actors = start()
    for actor in actors:
        docker("exec", actor, "touch", "/tmp/go")
    assert [exit_status(actor) for actor in actors] == [0, 0]
    wait_until(lambda: metric(learner, "distrl_run_finished"))
    compose("stop", "learner")  # spares the minute for which it stays
    assert exit_status(learner) == 0
    assert f"Resuming at step {saved:,}" in compose("logs", "learner")
    compose("cp", "learner:/data/run", tmp_path / "finished")
    assert summary(tmp_path / "finished")["status"] == "finished"
    assert summary(tmp_path / "finished")["env_steps"] >= 3000


def last_row(*flags):
    """Of a short run in one container, and what the run printed."""
    script = '"$@" run_dir=/tmp/run >&2 && tail -n 1 /tmp/run/metrics.jsonl'
    done = run_alone(
        "--read-only", "--tmpfs=/tmp:exec", *flags, IMAGE, "sh", "-c", script, "sh", *SHORT_TRAINING
    )
    return json.loads(done.stdout), done.stderr


def test_a_user_whom_the_image_does_not_list_gets_the_native_step():
    row, printed = last_row("--user=1234:1234")
    assert row["native_step"] == 1, printed


def test_the_step_stays_traced_where_its_cache_cannot_be_written():
    row, printed = last_row("--env=DISTRL_CACHE=/cache")
    assert row["native_step"] == 0
    assert "/cache cannot be written" in printed


def test_a_run_in_the_working_directory_is_refused_since_it_would_go_with_the_container():
    refusal = run_alone(IMAGE, *SHORT_TRAINING, status=2).stderr
    assert "run_dir" in refusal and "Permission denied" in refusal
