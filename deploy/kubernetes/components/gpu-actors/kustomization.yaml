# Each actor gets an NVIDIA GPU and the CUDA image. For the learner, add the component `gpu`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {labelSelector: app.kubernetes.io/component=actor} # a Job, or a Deployment if autoscaled
    path: actors.yaml
  - target: {kind: Job, labelSelector: app.kubernetes.io/component=learner}
    patch: | # actors get the config from their learner, and `auto` could leave the GPU idle
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: actor_device=cuda}
