apiVersion: batch/v1
kind: Job
metadata:
  name: distrl-actor
  labels:
    app.kubernetes.io/component: actor
spec:
  # Indexed, so that each actor has its own retries and back-off. In a plain Job they share one delay, which
  # every preemption doubles and starts anew, until no actor is replaced.
  completionMode: Indexed
  completions: 4 # `make deploy` sets both from `actors` in the config
  parallelism: 4
  backoffLimitPerIndex: 5
  successPolicy: # an actor exits 0 only when the run is over, so the others, pending ones too, can go
    rules: [{succeededCount: 1}]
  podFailurePolicy:
    rules:
      - action: Ignore # preempted, evicted, or its node is gone
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore # SIGTERM
        onExitCodes: {operator: In, values: [143]}
      - action: FailIndex # bad input, such as a wrong key
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: distrl
        app.kubernetes.io/component: actor
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 10
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: actor
          image: distrl:local
          args:
            - distrl
            - actor
            - --learner=tcp://distrl-learner:5555
            - --keys=/keys
            - --patience=900 # longer than the learner's longest back-off
            - --metrics-host=0.0.0.0
            - --metrics-port=9100
          ports:
            - {name: metrics, containerPort: 9100}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: 1, memory: 1Gi}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 15
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: distrl-actor-keys, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
