apiVersion: batch/v1
kind: Job
metadata:
  name: distrl-learner
  namespace: distrl
spec:
  template:
    spec:
      hostname: distrl-learner
