# One learner and its actors. `make deploy` adds the Secrets distrl-learner-keys and distrl-actor-keys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: distrl
labels:
  - pairs: {app.kubernetes.io/name: distrl}
resources:
  - namespace.yaml
  - volume.yaml
  - learner
  - service.yaml
  - actors.yaml
  - network-policy.yaml
configMapGenerator:
  - name: distrl-config
    files: [run.yaml]
