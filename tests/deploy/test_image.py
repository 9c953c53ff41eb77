"""The Dockerfile and the Compose file, as far as they go without a container engine."""

import json
import os
import re
import shutil
import signal

import pytest
from commands import summary, wait_until
from image import copy_context
from programs import ROOT, make, program


@pytest.mark.slow
def test_the_image_holds_the_whole_package_and_runs_it_without_root(image, node):
    def files(package):
        found = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(package) for path in found}

    assert files(next(image.path("/opt/venv").glob("lib/*/site-packages/distrl"))) == files(ROOT / "distrl")
    default = node.start("default", image.entrypoint + image.command, [], {}, image.user, read_only=True)
    assert "learner" in default.ends_with(0).log
    assert node.start("who", ["id", "-un"], [], {}, image.user, True).ends_with(0).log == "distrl\n"


def test_make_image_sets_only_arguments_that_the_dockerfile_has_and_tags_cuda_as_the_overlay_expects():
    words = make("image", "DOCKER=echo", "IMAGE=mine:1", "DEVICE=cuda", "BUILD_FLAGS=--quiet").split()
    dockerfile = (ROOT / words[words.index("--file") + 1]).read_text()
    given = {word.split("=")[0] for word in words if "=" in word}
    assert "DEVICE" in given
    assert given <= set(re.findall(r"^ARG (\w+)", dockerfile, flags=re.MULTILINE))
    assert words[words.index("--tag") + 1] == "mine:1-cuda"
    assert words[-2:] == ["--quiet", "."]


def test_keys_and_runs_stay_out_of_the_image(tmp_path):
    clone = tmp_path / "clone"
    for name in ("keys/learner.secret", "distrl/keys/learner.secret", "runs/one/x", "distrl/__init__.py"):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).touch()
    shutil.copy(ROOT / ".dockerignore", clone)
    copy_context(clone, tmp_path / "sent")
    assert [path.name for path in (tmp_path / "sent").rglob("*") if path.is_file()] == ["__init__.py"]


@pytest.fixture
def services(short_run, tmp_path):
    """What `make monitor` would start, as Compose itself reads it."""
    reading = f"""sh -c '{program("docker-compose")} "$$0" "$$1" config --format json'"""
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none", "DOCKER_CONFIG": str(tmp_path)}
    printed = make("monitor", f"COMPOSE={reading}", f"CONFIG={short_run}", "N=2", **no_engine)
    return json.loads(printed)["services"]


def test_compose_mounts_files_that_exist_and_opens_ports_on_loopback_alone(services):
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    bound = [volume["source"] for volume in volumes if volume["type"] == "bind"]
    assert len(bound) == 5
    assert all(map(os.path.exists, bound))
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {(port["host_ip"], port["target"]) for port in ports} == {("127.0.0.1", 3000), ("127.0.0.1", 9090)}
    assert not any("network_mode" in service for service in services.values())  # `host` would open all


def test_compose_gives_each_lasting_service_time_to_stop(services):
    assert [name for name, service in services.items() if "stop_grace_period" not in service] == ["keygen"]


@pytest.mark.slow
def test_the_compose_services_make_keys_and_train_to_the_end(services, image, node, tmp_path):
    def start(name):
        scratch = tmp_path / f"tmp-{len(node.containers)}"
        scratch.mkdir()
        scratch.chmod(0o1777)
        (scratch / "go").touch()
        service, mounts = services[name], [(scratch, "/tmp", False)]
        for volume in service["volumes"]:
            source = tmp_path / volume["source"]
            if not source.exists():  # a new volume takes its owner from the image
                source.mkdir()
                shutil.chown(source, image.path(volume["target"]).stat().st_uid)
            mounts.append((source, volume["target"], volume.get("read_only")))
        command, environment = image.entrypoint + service["command"], service.get("environment", {})
        return node.start(name, command, mounts, environment, image.user, service["read_only"])

    start("keygen").ends_with(0)
    secret = (tmp_path / "learner-keys/learner.secret").read_text()
    start("keygen").ends_with(0)
    assert (tmp_path / "learner-keys/learner.secret").read_text() == secret

    learner, actors = (
        start("learner"),
        [start("actor") for _ in range(services["actor"]["deploy"]["replicas"])],
    )
    node.publish({"learner": learner.address})
    wait_until(lambda: learner.status is not None or learner.metric(9100, "distrl_run_finished"))
    for actor in actors:
        assert sorted(os.listdir(actor.ends_with(0).mounts["/keys"])) == ["actor.secret", "learner.public"]
    learner.signal(signal.SIGTERM)  # spares the minute for which it stays
    learner.ends_with(0)
    assert summary(tmp_path / "data/run")["env_steps"] >= 3000
