"""A real Prometheus, with both of our scrape configs and our rules, on a real run."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
import zmq
from commands import PATIENCE, free_port, scrape, wait_until
from programs import program
from sleepy import SLEEPY_RUN

DEPLOY = Path(__file__).parents[2] / "deploy"
MONITORING = DEPLOY / "monitoring"
DASHBOARD = json.loads((MONITORING / "grafana/dashboards/distrl.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if "targets" in panel}
FOR_SEVERAL_AGENTS = {"Return by policy", "Rating", "Score against the pool"}
MANIFESTS = {"distrl-learner": "learner/job.yaml", "distrl-actor": "actors.yaml"}


def fetch(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/{path}", timeout=PATIENCE) as response:
        return response.read()


def discovered_pods(job, address):
    """What Kubernetes discovery tells of the base's pods: 100 actors, each with past and future pods."""
    manifest = yaml.safe_load((DEPLOY / "kubernetes/base" / MANIFESTS[job["job_name"]]).read_text())
    pod, name = manifest["spec"]["template"], manifest["metadata"]["name"]
    (selector,) = job["kubernetes_sd_configs"][0]["selectors"]
    assert dict(pair.split("=") for pair in selector["label"].split(",")) == pod["metadata"]["labels"]
    for index in range(100) if manifest["spec"].get("completionMode") == "Indexed" else [""]:
        for turn, phase in enumerate(("Failed", "Failed", "Running", "Pending")):
            for port in pod["spec"]["containers"][0]["ports"]:
                meta = {
                    "namespace": "team",
                    "pod_name": f"{name}-{index}-{turn}",
                    "pod_phase": phase,
                    "pod_container_port_name": port["name"],
                    "pod_label_job_name": name,
                    "pod_annotation_batch_kubernetes_io_job_completion_index": str(index),
                }
                labels = {f"__meta_kubernetes_{key}": value for key, value in meta.items()}
                if (phase, port["name"]) != ("Running", "metrics"):
                    labels["should_be_dropped"] = "true"
                yield {"targets": [address], "labels": labels}


class Prometheus:
    """Sees one run twice: with no namespace, as under Compose, and in `team`. Only discovery is replaced."""

    def __init__(self, directory):
        self.ports = {job: free_port() for job in MANIFESTS}
        self._port, self._log = free_port(), directory / "prometheus.log"
        config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        for job in config["scrape_configs"]:
            job.pop("dns_sd_configs", None)
            job["static_configs"] = [{"targets": [self._address(job)]}]
        for job in yaml.safe_load((MONITORING / "prometheus-kubernetes.yml").read_text())["scrape_configs"]:
            job["static_configs"] = list(discovered_pods(job, self._address(job)))
            del job["kubernetes_sd_configs"]
            config["scrape_configs"].append(job | {"job_name": f"{job['job_name']}-pods"})
        (directory / "prometheus.yml").write_text(json.dumps(config))
        shutil.copy(MONITORING / "alerts.yml", directory)
        command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with self._log.open("w") as log:
            listen = f"--web.listen-address=127.0.0.1:{self._port}"
            self.process = subprocess.Popen([*command, listen], cwd=directory, stderr=log)

    def ask(self, page, **parameters):
        assert self.process.poll() is None, self._log.read_text()
        return json.loads(fetch(self._port, f"api/v1/{page}?{urllib.parse.urlencode(parameters)}"))["data"]

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.ask("rules")["groups"]

    def values(self, query):
        return [float(one["value"][1]) for one in self.ask("query", query=query)["result"]]

    def panel(self, title, namespace="team"):
        """The values of each query, with the variables filled in as by Grafana."""
        queries = (one["expr"].replace("$__rate_interval", "1m") for one in PANELS[title]["targets"])
        return [self.values(query.replace("$namespace", namespace)) for query in queries]

    def verdict(self):
        words = PANELS["Bottleneck"]["fieldConfig"]["defaults"]["mappings"][0]["options"]
        return [words[f"{code:.0f}"]["text"] for code in self.panel("Bottleneck")[0]]

    def series_ever(self):
        found = self.ask("series", **{"match[]": '{__name__=~"distrl.*", job!~"distrl-actor.*"}'})
        return {tuple(sorted(labels.items())) for labels in found}

    def _address(self, job):
        return f"127.0.0.1:{self.ports[job['job_name']]}"


@pytest.fixture
def prometheus(tmp_path):
    server = Prometheus(tmp_path)
    yield server
    server.process.kill()
    server.process.wait()


def empty_panels(prometheus):
    variable = next(one for one in DASHBOARD["templating"]["list"] if one["name"] == "namespace")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    choices = prometheus.ask(f"label/{label}/values", **{"match[]": metric})
    assert choices == ["team"]
    return [
        (title, choice)
        for choice in ("team", "", variable["allValue"])  # "" leaves only the run that has no namespace
        for title in PANELS.keys() - FOR_SEVERAL_AGENTS
        if not all(values and all(map(math.isfinite, values)) for values in prometheus.panel(title, choice))
    ]


@pytest.mark.slow
def test_prometheus_follows_a_run_from_its_start_through_lost_actors_to_its_end(prometheus, commands):
    (metrics_port, actor_port), listen = prometheus.ports.values(), f"tcp://127.0.0.1:{free_port()}"
    run = "learner", *SLEEPY_RUN, "run_dir=run", f"listen={listen}", f"metrics_port={metrics_port}"
    learner = commands.start(*run)
    wait_until(prometheus.is_ready)
    wait_until(lambda: prometheus.verdict() == ["No actors connected"])

    actors = [commands.start("actor", "--learner", listen, "--metrics-port", one) for one in (actor_port, 0)]
    wait_until(lambda: prometheus.panel("Return")[0] and prometheus.values("distrl_actor_mean_return"))
    wait_until(lambda: prometheus.verdict() == ["Actors: add more"])
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not empty_panels(prometheus), patience=20)
    assert empty_panels(prometheus) == []
    wait_until(lambda: prometheus.panel("Actors")[:2] == [[2], [2]])  # wanted, connected
    assert prometheus.panel("Alerts") == [[0]]
    for port in (metrics_port, actor_port):
        linted = subprocess.run([program("promtool"), "check", "metrics"], input=fetch(port, "metrics"))
        assert linted.returncode == 0

    # No label names a pod, and a sample of the actors stands for all.
    wait_until(lambda: set(prometheus.values("up")) == {1})
    targets = prometheus.ask("targets", state="active")["activeTargets"]
    assert sorted(one["labels"]["instance"] for one in targets if "namespace" in one["labels"]) == [
        *(f"distrl-actor/{index}" for index in range(8)),
        "distrl-learner",
    ]
    assert {name for one in targets for name in one["labels"]} == {"job", "instance", "namespace"}

    # The rate is the last series to appear, and each of the learner's two jobs scrapes in its own time.
    wait_until(lambda: len(prometheus.values("distrl_steps_per_second")) == 2)
    series = prometheus.series_ever()
    for lost in (1, 2, 3):
        actors.pop().kill()
        wait_until(lambda: scrape(metrics_port)["distrl_actors_lost_total"] == lost)  # noqa: B023
        actors.append(commands.start("actor", "--learner", listen))
        wait_until(lambda: "Joined" in actors[-1].err)
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(listen)
        stranger.send(b"garbage")
    wait_until(lambda: prometheus.panel("Alerts") == [[1]])
    refused = 'ALERTS{alertname="DistrlMessagesRefused", alertstate="firing"}'
    wait_until(lambda: prometheus.values(refused) == [1, 1])
    assert prometheus.values("distrl_actors_lost_total") == [3, 3]
    assert prometheus.series_ever() == series

    learner.terminate()
    learner.ends_with(143)
    wait_until(lambda: prometheus.verdict() == ["Learner stuck or gone"])
    commands.start(*run, "steps=1", f"linger_seconds={PATIENCE}")
    wait_until(lambda: prometheus.verdict() == ["Finished"] and not prometheus.ask("alerts")["alerts"])
    assert {rule["health"] for group in prometheus.ask("rules")["groups"] for rule in group["rules"]} == {
        "ok"
    }


@pytest.mark.slow
def test_the_dashboard_shows_a_self_play_runs_rating_and_each_policys_return(prometheus, commands):
    keys = (
        "env=team_envs:Duel",
        "policies={a: [player_0], b: [player_1]}",
        "steps=1e9",
        "compile=eager",
        "actors=1",
    )
    commands.start("train", *keys, f"metrics_port={next(iter(prometheus.ports.values()))}")
    wait_until(prometheus.is_ready)
    wait_until(lambda: all(prometheus.panel(title)[0] for title in FOR_SEVERAL_AGENTS))
    assert len(prometheus.panel("Return by policy")[0]) == 2
