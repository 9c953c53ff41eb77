# KEDA sets the number of actors. Nothing can scale a Job down, so they become a Deployment.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scaled-object.yaml]
patches:
  - target: {kind: Job, name: distrl-actor}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /apiVersion, value: apps/v1}
      - {op: replace, path: /kind, value: Deployment}
      - {op: remove, path: /spec/completionMode}
      - {op: remove, path: /spec/completions}
      - {op: remove, path: /spec/parallelism}
      - {op: remove, path: /spec/backoffLimitPerIndex}
      - {op: remove, path: /spec/successPolicy}
      - {op: remove, path: /spec/podFailurePolicy}
      - {op: replace, path: /spec/template/spec/restartPolicy, value: Always}
      - op: add
        path: /spec/selector
        value:
          matchLabels: {app.kubernetes.io/name: distrl, app.kubernetes.io/component: actor}
