"""The overlay `gpu-actors` on a real API server. No pod here gets a GPU."""

import json
import os

import pytest
from kubelet import Kubelet
from programs import ROOT

KUBERNETES = ROOT / "deploy/kubernetes"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("components", "learners", "actors"),
    [(["several-learners", "gpu", "gpu-actors"], 2, 4), (["autoscaled", "gpu-actors", "gpu"], 1, 1)],
    ids=["several-learners", "autoscaled"],
)
def test_gpu_actors_combine_with_gpu_learners_and_the_other_components(
    cluster, tmp_path, components, learners, actors
):
    there, namespace = os.path.relpath(KUBERNETES, tmp_path), components[0]
    own = {"resources": [f"{there}/base"], "components": [f"{there}/components/{one}" for one in components]}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(own))
    cluster.make("deploy", f"NAMESPACE={namespace}", f"OVERLAY={tmp_path}", "IMAGE=mine:1")
    ranks = cluster.waiting_pods(namespace, learners, "learner")
    for pod in ranks + cluster.waiting_pods(namespace, actors, "actor"):
        (container,) = pod["spec"]["containers"]
        assert container["image"] == "mine:1-cuda"
        assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
        assert "nvidia.com/gpu" in [one["key"] for one in pod["spec"]["tolerations"]]
    for pod in ranks:
        assert {"device=cuda", "actor_device=cuda"} <= set(pod["spec"]["containers"][0]["args"])


@pytest.mark.slow
def test_a_gpu_actor_that_finds_no_gpu_says_so_and_does_not_act_on_the_cpu(cluster, node, short_run):
    cluster.make("deploy", "NAMESPACE=no-gpu", "OVERLAY=gpu-actors", f"CONFIG={short_run} actors=1")
    kubelet = Kubelet(cluster, "no-gpu", node)
    kubelet.run_until(lambda: any(one.status is not None or "Joined" in one.log for one in node.containers))
    assert "actor_device is 'cuda', but torch" in kubelet.containers("actor")[0].ends_with(1).log
