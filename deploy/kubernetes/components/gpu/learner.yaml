apiVersion: batch/v1
kind: Job
metadata:
  name: any-learner
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: learner
          image: distrl:local-cuda
          resources:
            requests: {cpu: 3, memory: 12Gi}
            limits: {cpu: 3, memory: 12Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm} # NCCL needs more than a container's 64 MiB
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
