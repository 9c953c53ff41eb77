# Scraping, alerts and the dashboard, for the Prometheus Operator and Grafana's dashboard sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [pod-monitor.yaml, generated.yaml]
patches:
  - target: {group: monitoring.coreos.com}
    patch: | # by default, kube-prometheus-stack reads only what carries the name of its Helm release
      - {op: add, path: /metadata/labels, value: {release: kube-prometheus-stack}}
