# Each learner gets an NVIDIA GPU and the CUDA image. For the actors, add the component `gpu-actors`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Job, labelSelector: app.kubernetes.io/component=learner}
    path: learner.yaml
  - target: {kind: Job, labelSelector: app.kubernetes.io/component=learner}
    patch: | # `auto` would fall back to the CPU if the driver did not fit
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: device=cuda}
