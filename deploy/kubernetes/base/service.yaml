apiVersion: v1
kind: Service
metadata:
  name: distrl-learner
spec:
  selector:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/component: learner
    batch.kubernetes.io/job-name: distrl-learner # with several learners, rank 0 alone
  ports:
    - {name: actors, port: 5555, targetPort: actors}
    - {name: metrics, port: 9100, targetPort: metrics}
