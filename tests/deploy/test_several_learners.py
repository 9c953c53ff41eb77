"""The consent that `make deploy` gives several learners. tests/deploy/test_kubernetes.py runs their pods."""

import argparse
import json
import os
from pathlib import Path

import pytest
from programs import program

from deploy import cluster
from distrl.core.errors import InputError


@pytest.fixture
def render(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(program("kubectl")).parent), prepend=os.pathsep)
    asked = {"namespace": "distrl", "config": [], "keys": Path("keys"), "ranks": None, "image": "mine:1"}
    return lambda overlay: cluster.render(argparse.Namespace(overlay=overlay, **asked))


def consenting(objects):
    jobs = {
        one["metadata"]["name"]: one["spec"]["template"]["spec"] for one in objects if one["kind"] == "Job"
    }
    commands = {name: spec["containers"][0]["args"] for name, spec in jobs.items()}
    return {name: words for name, words in commands.items() if "insecure" in " ".join(words)}


def test_only_several_learners_get_consent_and_they_keep_their_keys(render):
    one, several = render("base"), render("several-learners")
    assert not consenting(one)
    assert not cluster.ranks_consent(one)
    assert consenting(several).keys() == {"distrl-learner", "distrl-learner-peer"}
    assert all({"insecure=true", "keys=/keys"} <= set(words) for words in consenting(several).values())
    assert "NetworkPolicy distrl-ranks" in cluster.ranks_consent(several)


def test_several_learners_are_refused_without_the_policy_that_guards_them(render):
    policy = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "distrl-ranks"},
    }
    patch = {
        "target": {"kind": "NetworkPolicy", "name": "distrl-ranks"},
        "patch": json.dumps(policy | {"$patch": "delete"}),
    }
    Path("mine").mkdir()
    resources = [os.path.relpath(cluster.KUBERNETES / "overlays/several-learners", "mine")]
    Path("mine/kustomization.yaml").write_text(json.dumps({"resources": resources, "patches": [patch]}))
    with pytest.raises(InputError, match="not the NetworkPolicy distrl-ranks"):
        cluster.ranks_consent(render("mine"))
