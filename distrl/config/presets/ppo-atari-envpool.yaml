# The same through EnvPool: env=envpool:Breakout-v5 picks a game. Needs the envpool extra.
env: envpool:Pong-v5
env_args:
  stack_num: 1 # a view stacks the frames, so that each is sent once
steps: 10_000_000
precision: auto
connectors: [clip_reward]
views:
  obs: "-3:0"
network:
  encoder: nature_cnn
  encoder_width: 512
  hidden: []
ppo:
  rollout_length: 32
  batch_size: 2048 # so 64 environments, which keep a GPU machine's cores busy
  minibatch_size: 256
  epochs: 4
  learning_rate: {start: 5e-4, end: 0}
  clip_range: 0.2
  gae_lambda: 0.95
