apiVersion: 1
providers:
  - name: distrl
    type: file
    options: {path: /var/lib/grafana/dashboards}
