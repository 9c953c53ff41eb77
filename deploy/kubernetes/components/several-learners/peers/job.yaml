apiVersion: batch/v1
kind: Job
metadata:
  name: distrl-learner
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  template:
    spec:
      containers:
        - name: learner
          command: [tini, --, sh, -c, 'RANK=$((JOB_COMPLETION_INDEX + 1)) exec "$@"', sh]
      volumes:
        - name: data
          persistentVolumeClaim: null
          emptyDir: {}
