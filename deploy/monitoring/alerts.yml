# A run is a namespace; without that label, all learners are one run. Rules of one group are evaluated in
# order, so each may use those above it.
#
# env_steps, updates, episodes and run_seconds fall back to the checkpoint when a learner restarts, which
# rate() would read as a jump. Rates come from the counters that start again at zero.
groups:
  - name: distrl
    rules:
      - record: distrl:finished
        expr: max by (namespace) (distrl_run_finished)
      - record: distrl:unfinished # goes on for a day after the learner is gone
        expr: 1 + (last_over_time(distrl:finished[1d]) == 0)
      - record: distrl:steps_per_second
        expr: sum by (namespace) (rate(distrl_trained_steps_total[5m]))

      # The evidence for what to scale. distrl/telemetry/bottleneck.py has the same thresholds.
      - record: distrl:learner_wait_share # of the slowest rank, which sets the pace
        expr: |
          min by (namespace) (
            sum without (phase) (rate(distrl_phase_seconds_total{phase="wait"}[5m]))
            / clamp_min(sum without (phase) (rate(distrl_phase_seconds_total[5m])), 1e-9)
          )
      - record: distrl:actors_at_work
        expr: sum by (namespace) (rate(distrl_fleet_phase_seconds_total{phase!="wait"}[5m]))
      - record: distrl:actors_in_transit
        expr: sum by (namespace) (rate(distrl_transit_seconds_total[5m]))
      - record: distrl:transit_share
        expr: distrl:actors_in_transit / clamp_min(distrl:actors_in_transit + distrl:actors_at_work, 1e-9)
      - record: distrl:actors_in_use_share # while the learner waits
        expr: |
          (distrl:actors_at_work + distrl:actors_in_transit) / clamp_min(
            sum by (namespace) (
              sum without (phase) (rate(distrl_phase_seconds_total{phase="wait"}[5m]))
              * (avg_over_time(distrl_actors_connected[5m]) - avg_over_time(distrl_actors_overdue[5m]))
            ),
            1e-9
          )
      - record: distrl:bottleneck # the first that holds; the dashboard has the words
        expr: |
          0 * (last_over_time(distrl:finished[1d]) == 1)
          or 1 * (distrl:unfinished unless distrl:finished)
          or 1 + (max by (namespace) (rate(distrl_phase_seconds_total[5m])) == 0)
          or 2 + (sum by (namespace) (distrl_actors_connected) == 0)
          or 3 + 0 * (distrl:learner_wait_share < 0.25)
          or 4 + 0 * (distrl:transit_share >= 1 / 3)
          or 5 + 0 * (distrl:actors_in_use_share > 0 < 2 / 3 and max by (namespace) (distrl_max_lag))
          or 6 + 0 * distrl:learner_wait_share

      # The range of the return over the whole run. It starts anew while a run is young, so that the next run
      # in a namespace is not held to the last one's returns, nor any run to a few lucky episodes.
      - record: distrl:settled
        expr: |
          1 + 0 * (
            max by (namespace) (distrl_episodes_total) >= 100
            and max by (namespace) (distrl_run_seconds_total) >= 120
          )
      - record: distrl:return
        expr: avg by (namespace) (distrl_mean_return)
      - record: distrl:best_return
        expr: (last_over_time(distrl:best_return[1d]) > distrl:return and distrl:settled) or distrl:return
      - record: distrl:worst_return
        expr: (last_over_time(distrl:worst_return[1d]) < distrl:return and distrl:settled) or distrl:return

      - alert: DistrlLearnerStalled
        expr: distrl:unfinished unless distrl:steps_per_second > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The run is not finished, and nothing has been trained for 10 minutes.
          description: The learner is gone, stuck or without actors. Run `distrl status`, and read its log.

      - alert: DistrlActorsLost
        expr: | # with a learner that seldom waits, an autoscaler is right to run few
          sum by (namespace) (distrl_actors_connected - distrl_actors_overdue)
          < sum by (namespace) (distrl_actors_wanted) / 2
          and distrl:learner_wait_share >= 0.25
          and distrl:unfinished
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Fewer than half of the actors deliver, and the learner waits for them.
          description: Look for pending pods, a cut link or a hung environment.

      - alert: DistrlActorsCrashing
        expr: |
          sum by (namespace) (increase(distrl_actors_lost_total[15m]))
          > 3 * sum by (namespace) (distrl_actors_wanted)
          and distrl:unfinished
        labels: {severity: warning}
        annotations:
          summary: The fleet has been lost more than three times over in 15 minutes.
          description: The learner's log has the environment's errors. If it has none, look for OOM kills.

      - alert: DistrlLagHigh
        expr: | # on-policy, too much lag shows as discards; off-policy, the usual lag is the number of actors
          (
            sum by (namespace) (rate(distrl_discarded_steps_total{reason="stale"}[5m]))
            / sum by (namespace) (rate(distrl_received_steps_total[5m])) > 0.1
            or max by (namespace) (avg_over_time(distrl_policy_lag[5m]) unless distrl_max_lag)
            > 4 * sum by (namespace) (distrl_actors_connected + 1)
            and sum by (namespace) (distrl_actors_connected) > 0
          )
          and distrl:unfinished
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Fragments come from a policy that is too old.
          description: Some actors or links are much slower than the rest. Remove them, or raise ppo.max_lag.

      - alert: DistrlReturnCollapsed
        expr: |
          distrl:return < (distrl:best_return + distrl:worst_return) / 2
          and distrl:return < distrl:best_return - abs(distrl:best_return) / 2
          and distrl:unfinished
          unless max by (namespace) (distrl_rating)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The return has lost more than half of what it had gained.
          description: checkpoints/best.safetensors has the best policy. Try a lower learning rate.

      - alert: DistrlCheckpointOld
        expr: |
          max by (namespace) (distrl_checkpoint_age_seconds > 2 * distrl_checkpoint_interval_seconds + 300)
          and distrl:unfinished
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Updates have gone unsaved for 5 minutes more than two checkpoint intervals.
          description: The volume may be full or read-only. The learner's log has the cause.

      - alert: DistrlMessagesRefused
        expr: |
          sum by (namespace) (
            increase(distrl_refused_messages_total[15m]) + increase(distrl_refused_connections_total[15m])
          ) > 0
          and distrl:unfinished
        labels: {severity: warning}
        annotations:
          summary: The learner has refused messages or connections in the last 15 minutes.
          description: An actor has a wrong key or version, or the peer is no actor. The learner's log says which.
