# Gives each rank's pod a name. The ranks must find each other before any of them is ready.
apiVersion: v1
kind: Service
metadata:
  name: distrl-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: distrl, app.kubernetes.io/component: learner}
---
# gloo and NCCL pick their ports at random, and have no keys. This policy is all that guards them and the
# store, and it is why the ranks are given insecure=true. It needs a network plugin that enforces it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distrl-ranks
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: distrl, app.kubernetes.io/component: learner}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: distrl, app.kubernetes.io/component: learner}
