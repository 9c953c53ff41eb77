# Learners only. They report for the whole fleet, so the number of series does not grow with it.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: distrl
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: distrl, app.kubernetes.io/component: learner}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings: # a pod's replacement carries on its series
        - sourceLabels:
            - __meta_kubernetes_pod_label_job_name
            - __meta_kubernetes_pod_annotation_batch_kubernetes_io_job_completion_index
          separator: /
          regex: ([^/]+(?:/.+)?)/?
          targetLabel: instance
        - {action: labeldrop, regex: pod}
