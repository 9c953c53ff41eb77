# distrl train examples/attention.yaml
env: CartPole-v1
steps: 80_000
envs_per_actor: 32
connectors:
  - examples.sensors:Keep: {places: [0, 2]} # without the speeds, the policy needs the past
network:
  encoder: examples.attention:Attention
  encoder_args: {width: 16}
  shared: true
ppo:
  rollout_length: 64
  minibatch_size: 512
  epochs: 4
  learning_rate: {start: 3e-3, end: 1e-4}
