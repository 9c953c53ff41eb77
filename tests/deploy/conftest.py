import json
import re

import pytest
from cluster import Cluster
from image import Image
from node import Node
from programs import ROOT

# It holds still after some steps until /tmp/go exists, so that a test acts in the middle of a run.
_WINDY = """
import itertools, os, time
import gymnasium

steps = itertools.count()

def gated(reward):
    if next(steps) == 1000:
        while not os.path.exists("/tmp/go"):
            time.sleep(0.05)
    return reward

def make():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), gated)
"""


@pytest.fixture(scope="session")
def own_code(tmp_path_factory):
    """The manual's Dockerfile, beside the environment windy:make that it adds to an image."""
    directory = tmp_path_factory.mktemp("own-code")
    (directory / "windy.py").write_text(_WINDY)
    (directory / "windy.py").chmod(0o644)
    manual = (ROOT / "docs/how-to/kubernetes.md").read_text()
    (directory / "Dockerfile").write_text(re.search(r"```dockerfile\n(.*?)```", manual, flags=re.DOTALL)[1])
    return directory


@pytest.fixture(scope="session")
def image(tmp_path_factory, own_code):
    built = Image(tmp_path_factory.mktemp("image"))
    built.build((ROOT / "deploy/Dockerfile").read_text(), ROOT)
    built.build((own_code / "Dockerfile").read_text(), own_code)
    return built


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        started.start()
        yield started
    finally:
        started.stop()


@pytest.fixture
def node(image, tmp_path):
    started = Node(tmp_path, image)
    yield started
    started.close()


@pytest.fixture
def short_run(tmp_path):
    path = tmp_path / "run.yaml"
    ppo = {"rollout_length": 16, "epochs": 1, "minibatch_size": 256}
    path.write_text(
        json.dumps({"env": "windy:make", "steps": 3000, "actors": 2, "compile": "eager", "ppo": ppo})
    )
    return path
