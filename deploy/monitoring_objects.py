"""`make manifests`. Kustomize reads no file outside its directory, so the overlay gets a generated copy."""

import json
from pathlib import Path

from ruamel.yaml import YAML

MONITORING = Path(__file__).with_name("monitoring")
GENERATED = Path(__file__).parent / "kubernetes/components/prometheus-operator/generated.yaml"


def main() -> None:
    rules = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "distrl"},
        "spec": YAML(typ="safe").load(MONITORING / "alerts.yml"),
    }
    panels = json.loads((MONITORING / "grafana/dashboards/distrl.json").read_bytes())
    dashboard = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "distrl-dashboard", "labels": {"grafana_dashboard": "1"}},
        "data": {"distrl.json": json.dumps(panels)},
    }
    # JSON is YAML too. One line for each object keeps the copy out of the way in a diff.
    objects = "\n---\n".join(json.dumps(one) for one in (rules, dashboard))
    GENERATED.write_text(
        f"# Written by `make manifests` from deploy/monitoring. Edit the files there.\n{objects}\n"
    )


if __name__ == "__main__":
    main()
