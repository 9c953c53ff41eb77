apiVersion: batch/v1
kind: Job
metadata:
  name: any-actor
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: actor
          image: distrl:local-cuda
          resources: # it takes many environments to keep a GPU busy, and CUDA's libraries need memory too
            requests: {cpu: 3, memory: 8Gi}
            limits: {cpu: 3, memory: 8Gi, nvidia.com/gpu: 1}
