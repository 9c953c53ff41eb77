# One rank to a pod. Rank 0 is the base's Job, with the volume; the others are the Job distrl-learner-peer.
# The pods get torchrun's variables and do without torchrun, which would turn every exit status into 1.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [peers, network.yaml]
configMapGenerator:
  - name: distrl-ranks
    literals:
      - WORLD_SIZE=2 # `make deploy RANKS=N` sets this, and the number of peers
      - MASTER_ADDR=distrl-learner.distrl-ranks
      - MASTER_PORT=29500
      - LOCAL_RANK=0
      - RANK=0
patches:
  - target: {kind: Job}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/envFrom, value: [{configMapRef: {name: distrl-ranks}}]}
  - target: {kind: Job, labelSelector: app.kubernetes.io/component=learner}
    patch: | # when a rank's node vanishes, the other ranks fail with it, and that counts
      - {op: replace, path: /spec/backoffLimit, value: 20}
      - {op: add, path: /spec/template/spec/subdomain, value: distrl-ranks}
  # The ranks talk in clear. The reason for this consent is the NetworkPolicy in network.yaml, which lets
  # only learners' pods reach their ports. The actors still need their keys.
  - target: {kind: Job, labelSelector: app.kubernetes.io/component=learner}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: insecure=true}
  - path: first-rank.yaml
  - path: actors.yaml
