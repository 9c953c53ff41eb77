# Closes all ports of distrl's pods but the metrics, which this namespace and `monitoring` may read.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distrl-metrics
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: distrl}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9100}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distrl-actors-to-learner
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: distrl, app.kubernetes.io/component: learner}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: distrl, app.kubernetes.io/component: actor}
      ports: [{port: 5555}]
