apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distrl-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
