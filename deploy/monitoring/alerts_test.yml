# promtool test rules deploy/monitoring/alerts_test.yml
#
# Each namespace is a run, named for what happens in it. A check lists all that fire, so the rest are quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: DistrlLearnerStalled
    interval: 1m
    input_series:
      - {series: 'distrl_run_finished', values: 0x60}
      - {series: 'distrl_trained_steps_total', values: 0+100x10 1000x50}
      - {series: 'distrl_run_finished{namespace="gone"}', values: 0x10 stale}
      - {series: 'distrl_trained_steps_total{namespace="gone"}', values: 0+100x10 stale}
      - {series: 'distrl_run_finished{namespace="healthy"}', values: 0x60}
      - {series: 'distrl_trained_steps_total{namespace="healthy"}', values: 0+100x60}
      - {series: 'distrl_run_finished{namespace="restarted", instance="a"}', values: 0x10 stale}
      - {series: 'distrl_trained_steps_total{namespace="restarted", instance="a"}', values: 0+100x10 stale}
      - {series: 'distrl_run_finished{namespace="restarted", instance="b"}', values: _x15 0x45}
      - {series: 'distrl_trained_steps_total{namespace="restarted", instance="b"}', values: _x15 0+100x45}
      - {series: 'distrl_run_finished{namespace="finished-by-the-next-pod", instance="a"}', values: 0x5 stale}
      - series: distrl_trained_steps_total{namespace="finished-by-the-next-pod", instance="a"}
        values: 0+100x5 stale
      - series: distrl_run_finished{namespace="finished-by-the-next-pod", instance="b"}
        values: _x7 0 0 1 stale
      - series: distrl_trained_steps_total{namespace="finished-by-the-next-pod", instance="b"}
        values: _x7 0+100x2 stale
      - series: distrl_run_finished{namespace="gone-after-an-earlier-run", instance="a"}
        values: 1 1 stale
      - series: distrl_run_finished{namespace="gone-after-an-earlier-run", instance="b"}
        values: _x4 0x6 stale
      - series: distrl_trained_steps_total{namespace="gone-after-an-earlier-run", instance="b"}
        values: _x4 0+100x6 stale
    alert_rule_test:
      - {eval_time: 17m, alertname: DistrlLearnerStalled, exp_alerts: []}
      - eval_time: 21m
        alertname: DistrlLearnerStalled
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: &DistrlLearnerStalled
              summary: The run is not finished, and nothing has been trained for 10 minutes.
              description: The learner is gone, stuck or without actors. Run `distrl status`, and read its log.
          - exp_labels: {namespace: gone, severity: critical}
            exp_annotations: *DistrlLearnerStalled
          - exp_labels: {namespace: gone-after-an-earlier-run, severity: critical}
            exp_annotations: *DistrlLearnerStalled
      - eval_time: 55m
        alertname: DistrlLearnerStalled
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: *DistrlLearnerStalled
          - exp_labels: {namespace: gone, severity: critical}
            exp_annotations: *DistrlLearnerStalled
          - exp_labels: {namespace: gone-after-an-earlier-run, severity: critical}
            exp_annotations: *DistrlLearnerStalled

  - name: DistrlActorsLost
    interval: 1m
    input_series:
      - {series: 'distrl_run_finished{namespace="preempted"}', values: 0x60}
      - {series: 'distrl_actors_wanted{namespace="preempted"}', values: 8x60}
      - {series: 'distrl_actors_connected{namespace="preempted"}', values: 8x9 3x50}
      - {series: 'distrl_actors_overdue{namespace="preempted"}', values: 0x60}
      - {series: 'distrl_phase_seconds_total{namespace="preempted", phase="wait"}', values: 0+30x60}
      - {series: 'distrl_phase_seconds_total{namespace="preempted", phase="update"}', values: 0+30x60}
      - {series: 'distrl_run_finished{namespace="hung"}', values: 0x60}
      - {series: 'distrl_actors_wanted{namespace="hung"}', values: 8x60}
      - {series: 'distrl_actors_connected{namespace="hung"}', values: 8x60}
      - {series: 'distrl_actors_overdue{namespace="hung"}', values: 0x9 6x50}
      - {series: 'distrl_phase_seconds_total{namespace="hung", phase="wait"}', values: 0+30x60}
      - {series: 'distrl_phase_seconds_total{namespace="hung", phase="update"}', values: 0+30x60}
      - {series: 'distrl_run_finished{namespace="replaced"}', values: 0x60}
      - {series: 'distrl_actors_wanted{namespace="replaced"}', values: 8x60}
      - {series: 'distrl_actors_connected{namespace="replaced"}', values: 8x9 1x3 8x46}
      - {series: 'distrl_actors_overdue{namespace="replaced"}', values: 0x60}
      - {series: 'distrl_phase_seconds_total{namespace="replaced", phase="wait"}', values: 0+30x60}
      - {series: 'distrl_phase_seconds_total{namespace="replaced", phase="update"}', values: 0+30x60}
      - {series: 'distrl_run_finished{namespace="scaled-down"}', values: 0x60}
      - {series: 'distrl_actors_wanted{namespace="scaled-down"}', values: 8x60}
      - {series: 'distrl_actors_connected{namespace="scaled-down"}', values: 2x60}
      - {series: 'distrl_actors_overdue{namespace="scaled-down"}', values: 0x60}
      - {series: 'distrl_phase_seconds_total{namespace="scaled-down", phase="wait"}', values: 0+3x60}
      - {series: 'distrl_phase_seconds_total{namespace="scaled-down", phase="update"}', values: 0+57x60}
      - {series: 'distrl_actors_wanted{namespace="finished"}', values: 8x60}
      - {series: 'distrl_actors_connected{namespace="finished"}', values: 8x9 0x50}
      - {series: 'distrl_actors_overdue{namespace="finished"}', values: 0x60}
      - {series: 'distrl_phase_seconds_total{namespace="finished", phase="wait"}', values: 0+30x60}
      - {series: 'distrl_phase_seconds_total{namespace="finished", phase="update"}', values: 0+30x60}
      - {series: 'distrl_run_finished{namespace="finished"}', values: 0x9 1x50}
      - {series: 'distrl_run_finished{namespace="one-rank-empty"}', values: 0x60}
      - {series: 'distrl_actors_wanted{namespace="one-rank-empty", instance="a"}', values: 8x60}
      - {series: 'distrl_actors_connected{namespace="one-rank-empty", instance="a"}', values: 8x60}
      - {series: 'distrl_actors_overdue{namespace="one-rank-empty", instance="a"}', values: 0x60}
      - series: distrl_phase_seconds_total{namespace="one-rank-empty", instance="a", phase="wait"}
        values: 0+30x60
      - series: distrl_phase_seconds_total{namespace="one-rank-empty", instance="a", phase="update"}
        values: 0+30x60
      - {series: 'distrl_actors_wanted{namespace="one-rank-empty", instance="b"}', values: 8x60}
      - {series: 'distrl_actors_connected{namespace="one-rank-empty", instance="b"}', values: 8x9 0x50}
      - {series: 'distrl_actors_overdue{namespace="one-rank-empty", instance="b"}', values: 0x60}
      - series: distrl_phase_seconds_total{namespace="one-rank-empty", instance="b", phase="wait"}
        values: 0+30x60
      - series: distrl_phase_seconds_total{namespace="one-rank-empty", instance="b", phase="update"}
        values: 0+30x60
    alert_rule_test:
      - {eval_time: 14m, alertname: DistrlActorsLost, exp_alerts: []}
      - eval_time: 16m
        alertname: DistrlActorsLost
        exp_alerts:
          - exp_labels: {namespace: preempted, severity: warning}
            exp_annotations: &DistrlActorsLost
              summary: Fewer than half of the actors deliver, and the learner waits for them.
              description: Look for pending pods, a cut link or a hung environment.
          - exp_labels: {namespace: hung, severity: warning}
            exp_annotations: *DistrlActorsLost

  - name: DistrlActorsCrashing
    interval: 1m
    input_series:
      - {series: 'distrl_run_finished{namespace="crashing"}', values: 0x60}
      - {series: 'distrl_actors_wanted{namespace="crashing"}', values: 8x60}
      - {series: 'distrl_actors_lost_total{namespace="crashing"}', values: 0x19 4+4x40}
      - {series: 'distrl_run_finished{namespace="preempted-twice"}', values: 0x60}
      - {series: 'distrl_actors_wanted{namespace="preempted-twice"}', values: 8x60}
      - {series: 'distrl_actors_lost_total{namespace="preempted-twice"}', values: 0x19 8x4 16x35}
      - {series: 'distrl_run_finished{namespace="finished"}', values: 0x19 1x40}
      - {series: 'distrl_actors_wanted{namespace="finished"}', values: 8x60}
      - {series: 'distrl_actors_lost_total{namespace="finished"}', values: 0x19 4+4x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: DistrlActorsCrashing, exp_alerts: []}
      - eval_time: 30m
        alertname: DistrlActorsCrashing
        exp_alerts:
          - exp_labels: {namespace: crashing, severity: warning}
            exp_annotations: &DistrlActorsCrashing
              summary: The fleet has been lost more than three times over in 15 minutes.
              description: The learner's log has the environment's errors. If it has none, look for OOM kills.

  - name: DistrlLagHigh
    interval: 1m
    input_series:
      - {series: 'distrl_run_finished{namespace="discarding"}', values: 0x60}
      - {series: 'distrl_received_steps_total{namespace="discarding"}', values: 0+1000x60}
      - series: distrl_discarded_steps_total{namespace="discarding", reason="stale"}
        values: 0x9 200+200x50
      - {series: 'distrl_run_finished{namespace="discarding-little"}', values: 0x60}
      - {series: 'distrl_received_steps_total{namespace="discarding-little"}', values: 0+1000x60}
      - series: distrl_discarded_steps_total{namespace="discarding-little", reason="stale"}
        values: 0+50x60
      - {series: 'distrl_run_finished{namespace="on-policy"}', values: 0x60}
      - {series: 'distrl_max_lag{namespace="on-policy"}', values: 16x60}
      - {series: 'distrl_policy_lag{namespace="on-policy"}', values: 16x60}
      - {series: 'distrl_actors_connected{namespace="on-policy"}', values: 2x60}
      - {series: 'distrl_run_finished{namespace="off-policy"}', values: 0x60}
      - {series: 'distrl_policy_lag{namespace="off-policy"}', values: 2x9 40x50}
      - {series: 'distrl_actors_connected{namespace="off-policy"}', values: 2x60}
      - {series: 'distrl_run_finished{namespace="off-policy-large"}', values: 0x60}
      - {series: 'distrl_policy_lag{namespace="off-policy-large"}', values: 300x60}
      - {series: 'distrl_actors_connected{namespace="off-policy-large"}', values: 256x60}
      - {series: 'distrl_run_finished{namespace="uneven-ranks"}', values: 0x60}
      - {series: 'distrl_policy_lag{namespace="uneven-ranks", instance="a"}', values: 40x60}
      - {series: 'distrl_actors_connected{namespace="uneven-ranks", instance="a"}', values: 38x60}
      - {series: 'distrl_policy_lag{namespace="uneven-ranks", instance="b"}', values: 40x60}
      - {series: 'distrl_actors_connected{namespace="uneven-ranks", instance="b"}', values: 2x60}
      - {series: 'distrl_run_finished{namespace="finished"}', values: 0x9 1x50}
      - {series: 'distrl_policy_lag{namespace="finished"}', values: 40x60}
      - {series: 'distrl_actors_connected{namespace="finished"}', values: 2x60}
    alert_rule_test:
      - {eval_time: 15m, alertname: DistrlLagHigh, exp_alerts: []}
      - eval_time: 25m
        alertname: DistrlLagHigh
        exp_alerts:
          - exp_labels: {namespace: discarding, severity: warning}
            exp_annotations: &DistrlLagHigh
              summary: Fragments come from a policy that is too old.
              description: Some actors or links are much slower than the rest. Remove them, or raise ppo.max_lag.
          - exp_labels: {namespace: off-policy, severity: warning}
            exp_annotations: *DistrlLagHigh

  - name: DistrlReturnCollapsed
    interval: 1m
    input_series:
      - {series: 'distrl_run_finished{namespace="positive"}', values: 0x60}
      - {series: 'distrl_mean_return{namespace="positive"}', values: 20+48x10 100x49}
      - {series: 'distrl_episodes_total{namespace="positive"}', values: 1000+100x60}
      - {series: 'distrl_run_seconds_total{namespace="positive"}', values: 600+60x60}
      - {series: 'distrl_run_finished{namespace="negative"}', values: 0x60}
      - {series: 'distrl_mean_return{namespace="negative"}', values: -1200+105x10 -900x49}
      - {series: 'distrl_episodes_total{namespace="negative"}', values: 1000+100x60}
      - {series: 'distrl_run_seconds_total{namespace="negative"}', values: 600+60x60}
      - {series: 'distrl_run_finished{namespace="negative-dip"}', values: 0x60}
      - {series: 'distrl_mean_return{namespace="negative-dip"}', values: -1200+105x10 -300x49}
      - {series: 'distrl_episodes_total{namespace="negative-dip"}', values: 1000+100x60}
      - {series: 'distrl_run_seconds_total{namespace="negative-dip"}', values: 600+60x60}
      - {series: 'distrl_run_finished{namespace="plateau"}', values: 0x60}
      - {series: 'distrl_mean_return{namespace="plateau"}', values: 490+1x10 480x49}
      - {series: 'distrl_episodes_total{namespace="plateau"}', values: 1000+100x60}
      - {series: 'distrl_run_seconds_total{namespace="plateau"}', values: 600+60x60}
      - {series: 'distrl_run_finished{namespace="recovered"}', values: 0x60}
      - {series: 'distrl_mean_return{namespace="recovered"}', values: 20+48x10 100x9 450x39}
      - {series: 'distrl_episodes_total{namespace="recovered"}', values: 1000+100x60}
      - {series: 'distrl_run_seconds_total{namespace="recovered"}', values: 600+60x60}
      - {series: 'distrl_run_finished{namespace="lucky-start"}', values: 0x60}
      - {series: 'distrl_mean_return{namespace="lucky-start"}', values: 90 10x59}
      - {series: 'distrl_episodes_total{namespace="lucky-start"}', values: 1+50x60}
      - {series: 'distrl_run_seconds_total{namespace="lucky-start"}', values: 600+60x60}
      - {series: 'distrl_run_finished{namespace="next-run"}', values: 0x60}
      - {series: 'distrl_mean_return{namespace="next-run"}', values: 20+48x10 20x49}
      - {series: 'distrl_episodes_total{namespace="next-run"}', values: 1000+100x60}
      - {series: 'distrl_run_seconds_total{namespace="next-run"}', values: 600+60x10 0+60x49}
      - {series: 'distrl_run_finished{namespace="across-a-restart"}', values: 0x60}
      - {series: 'distrl_mean_return{namespace="across-a-restart"}', values: 20+48x10 stale _x4 100x44}
      - {series: 'distrl_episodes_total{namespace="across-a-restart"}', values: 1000+100x60}
      - {series: 'distrl_run_seconds_total{namespace="across-a-restart"}', values: 600+60x60}
      - {series: 'distrl_run_finished{namespace="self-play"}', values: 0x60}
      - {series: 'distrl_rating{namespace="self-play"}', values: 0+10x60}
      - {series: 'distrl_mean_return{namespace="self-play"}', values: 20+48x10 100x49}
      - {series: 'distrl_episodes_total{namespace="self-play"}', values: 1000+100x60}
      - {series: 'distrl_run_seconds_total{namespace="self-play"}', values: 600+60x60}
      - {series: 'distrl_mean_return{namespace="finished"}', values: 20+48x10 100x49}
      - {series: 'distrl_episodes_total{namespace="finished"}', values: 1000+100x60}
      - {series: 'distrl_run_seconds_total{namespace="finished"}', values: 600+60x60}
      - {series: 'distrl_run_finished{namespace="finished"}', values: 0x14 1x45}
    alert_rule_test:
      - {eval_time: 24m, alertname: DistrlReturnCollapsed, exp_alerts: []}
      - eval_time: 35m
        alertname: DistrlReturnCollapsed
        exp_alerts:
          - exp_labels: {namespace: positive, severity: warning}
            exp_annotations: &DistrlReturnCollapsed
              summary: The return has lost more than half of what it had gained.
              description: checkpoints/best.safetensors has the best policy. Try a lower learning rate.
          - exp_labels: {namespace: negative, severity: warning}
            exp_annotations: *DistrlReturnCollapsed
          - exp_labels: {namespace: across-a-restart, severity: warning}
            exp_annotations: *DistrlReturnCollapsed

  - name: DistrlCheckpointOld
    interval: 1m
    input_series:
      - {series: 'distrl_run_finished{namespace="disk-full"}', values: 0x60}
      - {series: 'distrl_checkpoint_age_seconds{namespace="disk-full"}', values: 20x9 60+60x50}
      - {series: 'distrl_checkpoint_interval_seconds{namespace="disk-full"}', values: 30x60}
      - {series: 'distrl_run_finished{namespace="saving"}', values: 0x60}
      - {series: 'distrl_checkpoint_age_seconds{namespace="saving"}', values: 20x60}
      - {series: 'distrl_checkpoint_interval_seconds{namespace="saving"}', values: 30x60}
      - {series: 'distrl_run_finished{namespace="hourly"}', values: 0x60}
      - {series: 'distrl_checkpoint_age_seconds{namespace="hourly"}', values: 0+60x60}
      - {series: 'distrl_checkpoint_interval_seconds{namespace="hourly"}', values: 3600x60}
      - {series: 'distrl_checkpoint_age_seconds{namespace="finished"}', values: 0+60x60}
      - {series: 'distrl_checkpoint_interval_seconds{namespace="finished"}', values: 30x60}
      - {series: 'distrl_run_finished{namespace="finished"}', values: 0x4 1x55}
    alert_rule_test:
      - {eval_time: 14m, alertname: DistrlCheckpointOld, exp_alerts: []}
      - eval_time: 20m
        alertname: DistrlCheckpointOld
        exp_alerts:
          - exp_labels: {namespace: disk-full, severity: critical}
            exp_annotations: &DistrlCheckpointOld
              summary: Updates have gone unsaved for 5 minutes more than two checkpoint intervals.
              description: The volume may be full or read-only. The learner's log has the cause.

  - name: DistrlMessagesRefused
    interval: 1m
    input_series:
      - {series: 'distrl_run_finished{namespace="malformed"}', values: 0x60}
      - {series: 'distrl_refused_messages_total{namespace="malformed"}', values: 0x9 1x50}
      - {series: 'distrl_refused_connections_total{namespace="malformed"}', values: 0x60}
      - {series: 'distrl_run_finished{namespace="wrong-key"}', values: 0x60}
      - {series: 'distrl_refused_messages_total{namespace="wrong-key"}', values: 0x60}
      - {series: 'distrl_refused_connections_total{namespace="wrong-key"}', values: 0x9 1x50}
      - {series: 'distrl_run_finished{namespace="restarted"}', values: 0x60}
      - {series: 'distrl_refused_messages_total{namespace="restarted"}', values: 7x9 0x50}
      - {series: 'distrl_refused_connections_total{namespace="restarted"}', values: 0x60}
      - {series: 'distrl_refused_messages_total{namespace="finished"}', values: 0x9 1x50}
      - {series: 'distrl_refused_connections_total{namespace="finished"}', values: 0x60}
      - {series: 'distrl_run_finished{namespace="finished"}', values: 0x9 1x50}
    alert_rule_test:
      - {eval_time: 9m, alertname: DistrlMessagesRefused, exp_alerts: []}
      - eval_time: 11m
        alertname: DistrlMessagesRefused
        exp_alerts:
          - exp_labels: {namespace: malformed, severity: warning}
            exp_annotations: &DistrlMessagesRefused
              summary: The learner has refused messages or connections in the last 15 minutes.
              description: An actor has a wrong key or version, or the peer is no actor. The learner's log says which.
          - exp_labels: {namespace: wrong-key, severity: warning}
            exp_annotations: *DistrlMessagesRefused
      - {eval_time: 30m, alertname: DistrlMessagesRefused, exp_alerts: []}
