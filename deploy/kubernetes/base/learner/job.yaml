apiVersion: batch/v1
kind: Job
metadata:
  name: distrl-learner
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/component: learner
spec:
  backoffLimit: 6
  podReplacementPolicy: Failed # the next learner waits until this one has saved
  podFailurePolicy:
    rules:
      - action: Ignore # preempted, evicted, or its node is gone
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore # SIGTERM
        onExitCodes: {operator: In, values: [143]}
      - action: FailJob # bad input stays bad
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: distrl
        app.kubernetes.io/component: learner
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # to end the update and save
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: learner
          image: distrl:local
          args:
            - distrl
            - learner
            - /config/run.yaml
            - run_dir=/data/run
            - keys=/keys
            - listen=tcp://0.0.0.0:5555
            - metrics_host=0.0.0.0
            - metrics_port=9100
            - linger_seconds=60 # for late actors, and for Prometheus to see the end
          env:
            - {name: DISTRL_CACHE, value: /data/cache} # a native build outlives the pod
          ports:
            - {name: actors, containerPort: 5555}
            - {name: metrics, containerPort: 9100}
          resources:
            requests: {cpu: 2, memory: 4Gi}
            limits: {cpu: 2, memory: 4Gi} # the thread count follows this
          startupProbe: # a large replay takes minutes to load
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /config, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: distrl-data}
        - name: config
          configMap: {name: distrl-config}
        - name: keys
          secret: {secretName: distrl-learner-keys, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
