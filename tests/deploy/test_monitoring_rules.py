"""What promtool says of the configs, the alerts and the metrics' names."""

import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from programs import program
from prometheus_client import CollectorRegistry, generate_latest

from distrl.algorithms import ALGORITHMS
from distrl.telemetry.catalog import ACTOR_METRICS, LEARNER_METRICS, algorithm_metrics
from distrl.telemetry.prometheus import Exporter

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy" / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
ALERTS = [rule["alert"] for group in RULES for rule in group["rules"] if "alert" in rule]
CATALOGS = {name: LEARNER_METRICS | algorithm_metrics(one.metrics) for name, one in ALGORITHMS.items()}


def promtool(*arguments, text=None):
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def everything_in(catalog):
    """As served, with the metrics that only some runs have."""
    with closing(Exporter(catalog, "127.0.0.1", None)) as exporter:
        exporter.metric_values = {
            f"{name}/x" if metric.label else name: 1 for name, metric in catalog.items()
        }
        registry = CollectorRegistry()
        registry.register(exporter)
        return generate_latest(registry).decode()


@pytest.mark.parametrize("role", [*CATALOGS, "actor"])
def test_promtool_finds_no_fault_with_any_metric(role):
    catalog = CATALOGS.get(role, ACTOR_METRICS)
    text = everything_in(catalog)
    assert all(f"# TYPE distrl_{name}" in text for name in catalog)
    promtool("check", "metrics", text=text)


def test_promtool_accepts_the_compose_config_and_its_rules():
    assert "rules found" in promtool("check", "config", MONITORING / "prometheus.yml")


def test_promtool_accepts_the_kubernetes_config_but_for_discovery(tmp_path):
    """Debian builds Prometheus without Kubernetes discovery."""
    config = yaml.safe_load((MONITORING / "prometheus-kubernetes.yml").read_text())
    for job in config["scrape_configs"]:
        del job["kubernetes_sd_configs"]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(MONITORING / "alerts.yml", tmp_path)
    assert "rules found" in promtool("check", "config", tmp_path / "prometheus.yml")


def test_the_alerts_fire_and_stay_quiet_as_their_cases_say():
    assert "SUCCESS" in promtool("test", "rules", MONITORING / "alerts_test.yml")


def test_each_alert_has_a_case_that_fires_and_one_that_stays_quiet():
    tests = yaml.safe_load((MONITORING / "alerts_test.yml").read_text())["tests"]
    cases = {(one["alertname"], bool(one["exp_alerts"])) for test in tests for one in test["alert_rule_test"]}
    assert cases == {(alert, fires) for alert in ALERTS for fires in (True, False)}


@pytest.mark.parametrize("file", ["alerts.yml", "alerts_test.yml", "grafana/dashboards/distrl.json"])
def test_only_metrics_that_every_learner_may_serve_are_named(file):
    served = set(re.findall(r"# TYPE (\w+)", everything_in(LEARNER_METRICS)))
    named = set(re.findall(r"\bdistrl_\w+", (MONITORING / file).read_text()))
    assert named and named - served == set()


def test_the_manual_lists_the_alerts():
    listed = re.findall(r"^\| `(Distrl\w+)`", (ROOT / "docs/how-to/monitoring.md").read_text(), re.MULTILINE)
    assert listed == ALERTS
