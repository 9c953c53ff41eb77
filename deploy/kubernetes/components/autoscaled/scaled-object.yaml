apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: distrl-actor
spec:
  scaleTargetRef: {name: distrl-actor}
  minReplicaCount: 0
  maxReplicaCount: 4 # `make deploy` sets this from `actors` in the config
  pollingInterval: 15
  cooldownPeriod: 30
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # The query counts the actors that are at work, not waiting. KEDA runs as many as make that 70%.
        threshold: "0.7"
        # It is above 0 while the run goes on, also through 15 minutes with no learner, and else empty,
        # which ends all actors.
        query: |
          clamp_min(
            sum(rate(distrl_fleet_phase_seconds_total{namespace="distrl", phase!="wait"}[3m])) or vector(0),
            0.1
          )
          and (
            min(distrl_run_finished{namespace="distrl"})
            or max(last_over_time(distrl_run_finished{namespace="distrl"}[15m]))
          ) == 0
