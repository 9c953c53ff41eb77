# Actors are dealt to the ranks in turn. A Service would send them all to the rank that is ready first.
apiVersion: batch/v1
kind: Job
metadata:
  name: distrl-actor
  namespace: distrl
spec:
  template:
    spec:
      containers:
        - name: actor
          command:
            - tini
            - --
            - sh
            - -c
            - |
              rank=$((JOB_COMPLETION_INDEX % WORLD_SIZE))
              test $rank = 0 || set -- "$@" --learner=tcp://distrl-learner-peer-$((rank - 1)).distrl-ranks:5555
              exec "$@"
            - sh
