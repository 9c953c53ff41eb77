apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../../base/learner]
nameSuffix: -peer
patches: [{path: job.yaml}]
