# A run on one machine, with keys, Prometheus and Grafana. `make monitor` starts it.
# Each lasting service states its stop_grace_period, since Podman would otherwise kill it at once.
name: distrl

x-distrl: &distrl
  image: ${IMAGE:-distrl:local}
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  keygen:
    <<: *distrl
    command:
      - sh
      - -ec
      - |
        test -e /keys/learner/learner.secret && exit
        distrl keygen /tmp/keys >/dev/null
        cp /tmp/keys/actor.secret /tmp/keys/learner.public /keys/actor
        cp /tmp/keys/actors.public /tmp/keys/learner.secret /keys/learner
    volumes: ["learner-keys:/keys/learner", "actor-keys:/keys/actor"]

  learner:
    <<: *distrl
    command:
      - distrl
      - learner
      - /config/run.yaml
      - actors=${ACTORS:-4}
      - run_dir=/data/run
      - keys=/keys
      - listen=tcp://0.0.0.0:5555
      - metrics_host=0.0.0.0
      - metrics_port=9100
      - linger_seconds=60
    environment: {DISTRL_CACHE: /data/cache}
    volumes:
      - data:/data
      - learner-keys:/keys:ro
      - type: bind
        source: ${RUN_CONFIG:-./kubernetes/base/run.yaml}
        target: /config/run.yaml
        read_only: true
    depends_on: &after-keygen
      keygen: {condition: service_completed_successfully}
    restart: on-failure:6
    stop_grace_period: 2m

  actor:
    <<: *distrl
    command:
      - distrl
      - actor
      - --learner=tcp://learner:5555
      - --keys=/keys
      - --patience=300
      - --metrics-host=0.0.0.0
      - --metrics-port=9100
    volumes: ["actor-keys:/keys:ro"]
    depends_on: *after-keygen
    restart: on-failure:6
    stop_grace_period: 10s
    deploy:
      replicas: ${ACTORS:-4}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    stop_grace_period: 10s
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    stop_grace_period: 10s
    environment: # anyone on this machine may look, and there is no default password to forget
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/distrl.json
    volumes:
      - ./monitoring/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./monitoring/grafana/dashboards:/var/lib/grafana/dashboards:ro

volumes:
  data:
  learner-keys:
  actor-keys:
  prometheus:
