"""`make deploy` against a real API server and its controllers."""

import base64
import copy
import json
import os
import re
import signal
import subprocess
import urllib.error

import pytest
import yaml
from cluster import role_of
from commands import summary, wait_until
from kubelet import Kubelet
from programs import ROOT, program

KUBERNETES = ROOT / "deploy/kubernetes"
OVERLAYS = ["base", *sorted(os.listdir(KUBERNETES / "overlays"))]
JOBS, SCALERS = "batch/v1/jobs", "keda.sh/v1alpha1/scaledobjects"
METRICS_PORT = 9100


@pytest.fixture(scope="module")
def deployed(cluster):
    """Deploys an overlay once, to a namespace of its name. Its pods stay pending."""
    printed = {}

    def deploy(overlay):
        if overlay not in printed:
            printed[overlay] = cluster.make(
                "deploy", f"OVERLAY={overlay}", f"NAMESPACE={overlay}", "IMAGE=mine:1"
            )
        return printed[overlay]

    return deploy


def own_overlay(directory, **kustomization):
    resources = [os.path.relpath(KUBERNETES / "base", directory)]
    (directory / "kustomization.yaml").write_text(json.dumps({"resources": resources} | kustomization))
    return f"OVERLAY={directory}"


def uids(cluster, namespace, kind):
    return {one["metadata"]["uid"] for one in cluster.list(namespace, kind).values()}


@pytest.mark.slow
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_each_overlay_is_accepted_and_its_pods_are_admitted_as_restricted(cluster, deployed, overlay):
    assert not re.search("Warning|deleted", deployed(overlay))
    learners, actors = {"several-learners": (2, 4), "autoscaled": (1, 1)}.get(overlay, (1, 4))
    pods = cluster.waiting_pods(overlay, learners, "learner") + cluster.waiting_pods(overlay, actors, "actor")
    secrets = cluster.list(overlay, "secrets")
    for pod in pods:
        (container,), is_learner = pod["spec"]["containers"], role_of(pod) == "learner"
        has_gpu = overlay == ("gpu" if is_learner else "gpu-actors")
        assert container["image"] == ("mine:1-cuda" if has_gpu else "mine:1")
        (keys,) = (secrets[one["secret"]["secretName"]] for one in pod["spec"]["volumes"] if "secret" in one)
        held = map(base64.b64decode, keys["data"].values())
        assert ((cluster.keys / "learner.secret").read_bytes() in held) == is_learner
        assert pod["spec"]["automountServiceAccountToken"] is False  # with which it might read other Secrets

    # The same pod less one safeguard, which only the restricted level demands.
    lax = {"metadata": {"name": "lax"}, "spec": copy.deepcopy(pods[0]["spec"])}
    del lax["spec"]["securityContext"]["runAsNonRoot"]
    with pytest.raises(urllib.error.HTTPError) as refusal:
        cluster.call("POST", f"/api/v1/namespaces/{overlay}/pods", lax)
    assert 'violates PodSecurity "restricted' in json.load(refusal.value)["message"]


@pytest.mark.slow
def test_the_manuals_own_overlay_and_the_reader_are_admitted(cluster, tmp_path):
    manual = (ROOT / "docs/how-to/kubernetes.md").read_text()
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/kustomization.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    cluster.make("deploy", "NAMESPACE=mine", f"OVERLAY={tmp_path / 'mine'}")
    for pod in cluster.waiting_pods("mine", 2, "learner"):
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert all(pod["spec"]["nodeSelector"] for pod in cluster.waiting_pods("mine", 4, "actor"))
    reader = yaml.safe_load((KUBERNETES / "reader.yaml").read_text())
    cluster.call("POST", "/api/v1/namespaces/mine/pods?fieldValidation=Strict", reader)


def test_a_misspelt_field_is_refused_and_the_running_jobs_stay(cluster, deployed, tmp_path):
    deployed("base")
    before = uids(cluster, "base", JOBS)
    patch = {"target": {"kind": "Job"}, "patch": "[{op: add, path: /spec/paralelism, value: 2}]"}
    assert "paralelism" in cluster.make(
        "deploy", "NAMESPACE=base", own_overlay(tmp_path, patches=[patch]), status=2
    )
    assert uids(cluster, "base", JOBS) == before


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("OVERLAY=gpus", "one of: autoscaled, base, gpu"),
        ("CONFIG=env=CartPole-v1 actors=2 step=5", "unknown key 'step'"),
        ("CONFIG=env=CartPole-v1", "Add actors=N"),
        ("RANKS=2", "needs OVERLAY=several-learners"),
    ],
)
def test_bad_input_is_refused_before_the_cluster_changes(cluster, argument, message):
    printed = cluster.make("deploy", "NAMESPACE=refused", argument, status=2)
    assert message in printed
    assert "Traceback" not in printed
    assert "refused" not in {
        one["metadata"]["name"] for one in cluster.call("GET", "/api/v1/namespaces")["items"]
    }


@pytest.mark.slow
def test_another_deploy_replaces_the_run_and_undeploy_leaves_only_its_volume_and_others_things(cluster):
    cluster.make("deploy", "NAMESPACE=again", "OVERLAY=autoscaled")
    volume = uids(cluster, "again", "persistentvolumeclaims")
    cluster.call("POST", "/api/v1/namespaces/again/secrets", {"metadata": {"name": "theirs"}})
    cluster.make(
        "deploy", "NAMESPACE=again", "OVERLAY=several-learners", "RANKS=3", "CONFIG=ppo-cartpole actors=5"
    )
    assert not cluster.list("again", SCALERS)
    cluster.waiting_pods("again", 3, "learner")
    cluster.waiting_pods("again", 5, "actor")

    assert "delete persistentvolumeclaim/distrl-data" in cluster.make("undeploy", "NAMESPACE=again")
    for kind in ("pods", JOBS, "configmaps", "services", "networking.k8s.io/v1/networkpolicies"):
        assert not cluster.list("again", kind)
    assert list(cluster.list("again", "secrets")) == ["theirs"]
    assert len(volume) == 1
    assert uids(cluster, "again", "persistentvolumeclaims") == volume


@pytest.mark.slow
def test_only_crashes_use_up_retries_and_bad_input_ends_the_job(cluster):
    cluster.make("deploy", "NAMESPACE=retries", "CONFIG=ppo-cartpole actors=1")

    def end_both(status, preempted=False):
        for pod in cluster.waiting_pods("retries", 2):
            cluster.report_exit(pod, status, preempted)

    end_both(143)
    end_both(137, preempted=True)
    end_both(1)
    cluster.waiting_pods("retries", 2)
    wait_until(lambda: all(job["status"].get("failed") for job in cluster.list("retries", JOBS).values()))
    assert [job["status"]["failed"] for job in cluster.list("retries", JOBS).values()] == [1, 1]
    end_both(2)
    for job in ("distrl-learner", "distrl-actor"):
        assert wait_until(lambda job=job: cluster.outcome("retries", job)) == "Failed"


@pytest.mark.slow
def test_one_actor_that_hears_the_end_releases_those_that_never_started(cluster):
    cluster.make("deploy", "NAMESPACE=end")
    cluster.report_exit(cluster.waiting_pods("end", 4, "actor")[0], 0)
    assert wait_until(lambda: cluster.outcome("end", "distrl-actor")) == "Complete"
    cluster.waiting_pods("end", 0, "actor")


def test_the_autoscaler_keeps_actors_while_the_run_goes_on_and_none_after(cluster, deployed, tmp_path):
    deployed("autoscaled")
    scaler = cluster.list("autoscaled", SCALERS)["distrl-actor"]["spec"]
    assert scaler["minReplicaCount"] == 0
    assert scaler["scaleTargetRef"]["name"] in cluster.list("autoscaled", "apps/v1/deployments")
    query = scaler["triggers"][0]["metadata"]["query"]

    def case(finished, worked, expected):
        series = {
            'distrl_run_finished{namespace="autoscaled"}': finished,
            'distrl_run_finished{namespace="another"}': "0x60",
            'distrl_fleet_phase_seconds_total{namespace="autoscaled", phase="env"}': worked,
            'distrl_fleet_phase_seconds_total{namespace="autoscaled", phase="wait"}': "0+600x60",
        }
        checks = [
            {
                "expr": query,
                "eval_time": at,
                "exp_samples": [{"labels": "{}", "value": value}] if value else [],
            }
            for at, value in expected.items()
        ]
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}

    cases = [
        case("0x10", "_", {"1m": 0.1}),  # no actor yet
        case("0x10 1 stale", "0+120x11 stale", {"9m": 2, "11m": None, "20m": None, "60m": None}),  # it ends
        case("0x10 stale", "0+120x10 stale", {"20m": 0.1, "30m": None}),  # the learner is away
        case("0x5 1 stale _ 0x5", "_", {"8m": None, "10m": 0.1}),  # deployed again, with more steps
    ]
    (tmp_path / "cases.yml").write_text(yaml.safe_dump({"tests": cases}))
    done = subprocess.run([program("promtool"), "test", "rules", "cases.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_operator_gets_the_present_alerts_and_dashboard():
    generated = (KUBERNETES / "components/prometheus-operator/generated.yaml").read_text()
    rules, dashboard = (json.loads(line) for line in generated.splitlines() if line.startswith("{"))
    sources, fix = ROOT / "deploy/monitoring", "Run `make manifests`."
    assert rules["spec"] == yaml.safe_load((sources / "alerts.yml").read_text()), fix
    panels = json.loads((sources / "grafana/dashboards/distrl.json").read_text())
    assert json.loads(dashboard["data"]["distrl.json"]) == panels, fix


@pytest.mark.slow
@pytest.mark.parametrize(("overlay", "ranks"), [("base", 1), ("several-learners", 2)])
def test_the_pods_train_to_the_end_through_a_preemption(cluster, node, short_run, overlay, ranks):
    namespace = f"{overlay}-run"
    cluster.make("deploy", f"NAMESPACE={namespace}", f"OVERLAY={overlay}", f"CONFIG={short_run}")
    kubelet, run_dir = Kubelet(cluster, namespace, node), node.directory / "distrl-data/run"

    def running(role):
        assert all(one.status in (None, 0, 143) for one in node.containers)
        return [one for one in kubelet.containers(role) if one.status is None]

    def all_learners_have(metric):
        return sum(one.metric(METRICS_PORT, metric) > 0 for one in running("learner")) == ranks

    kubelet.run_until(lambda: all_learners_have("distrl_trained_steps_total"))
    probes = ("startupProbe", "livenessProbe", "readinessProbe")
    kubelet.run_until(lambda: all(kubelet.passes(one, probe) for one in node.containers for probe in probes))
    assert len(running("actor")) == 2

    first = running("learner")
    first[-1].signal(signal.SIGTERM)
    for learner in first:
        learner.ends_with(143)
    saved = summary(run_dir)["env_steps"]
    assert 0 < saved < 3000
    for actor in running("actor"):
        (actor.mounts["/tmp"] / "go").touch()

    kubelet.run_until(lambda: all_learners_have("distrl_run_finished") and not running("actor"))
    for learner in running("learner"):
        learner.signal(signal.SIGTERM)  # spares the minute for which it stays
    jobs = cluster.list(namespace, JOBS)
    kubelet.run_until(lambda: not running("learner") and all(cluster.outcome(namespace, job) for job in jobs))
    assert {cluster.outcome(namespace, job) for job in jobs} == {"Complete"}
    assert [one.status for one in kubelet.containers("learner")] == [143] * ranks + [0] * ranks
    assert 0 in [one.status for one in kubelet.containers("actor")]
    assert any(f"Resuming at step {saved:,}" in one.log for one in kubelet.containers("learner"))
    assert summary(run_dir)["status"] == "finished"
    assert summary(run_dir)["env_steps"] >= 3000
