# distrl train examples/a2c.yaml
env: CartPole-v1
algorithm: examples.a2c:A2C
steps: 80_000
a2c:
  rollout_length: 16
