# Solves CartPole-v1 in a few seconds.
env: CartPole-v1
stop_return: 475
network:
  hidden: [32, 32]
ppo:
  rollout_length: 32
  batch_size: 1024
  minibatch_size: 512
  learning_rate: {start: 3e-3, end: 1e-4}
  entropy_weight: 0
