# For a Prometheus in the cluster that may list and watch pods.
# A pod's name and address are new after each preemption, so neither becomes a label: `instance` is the
# pod's Job and its index there, which the replacement inherits.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml] # beside this file

scrape_configs:
  - job_name: distrl-learner
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: "app.kubernetes.io/name=distrl,app.kubernetes.io/component=learner"}
    relabel_configs:
      - &running-with-metrics
        action: keep
        source_labels: [__meta_kubernetes_pod_phase, __meta_kubernetes_pod_container_port_name]
        regex: Running;metrics
      - &namespace
        source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name] # for a learner that no Job runs
        target_label: instance
      - &instance
        source_labels:
          - __meta_kubernetes_pod_label_job_name
          - __meta_kubernetes_pod_annotation_batch_kubernetes_io_job_completion_index
        separator: /
        regex: ([^/]+(?:/.+)?)/?
        target_label: instance

  # A sample of at most 8 actors of a Job. Alerts and dashboard use the learner's figures for all.
  - job_name: distrl-actor
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: "app.kubernetes.io/name=distrl,app.kubernetes.io/component=actor"}
    relabel_configs:
      - *running-with-metrics
      - action: keep
        source_labels: [__meta_kubernetes_pod_annotation_batch_kubernetes_io_job_completion_index]
        regex: "[0-7]"
      - *namespace
      - *instance
