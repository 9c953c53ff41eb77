import json
import re

import pytest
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
def image(tmp_path_factory):
    """The project's Dockerfile, and on top of it the manual's, which adds the environment windy:make."""
    built = Image(tmp_path_factory.mktemp("image"))
    built.build((ROOT / "deploy/Dockerfile").read_text(), ROOT)
    own_code = tmp_path_factory.mktemp("own-code")
    (own_code / "windy.py").write_text(_WINDY)
    manual = (ROOT / "docs/kubernetes.md").read_text()
    built.build(re.search(r"```dockerfile\n(.*?)```", manual, flags=re.DOTALL)[1], own_code)
    return built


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
