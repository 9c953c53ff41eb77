# Legged robots on a batched simulator, such as Isaac Lab or mjlab. Add env=... and envs_per_actor=4096.
steps: 100_000_000
network:
  hidden: [512, 256, 128]
  activation: elu
ppo:
  rollout_length: 24
  epochs: 5
  max_lag: 0
  learning_rate: 1e-3
  desired_kl: 0.01
  entropy_weight: 0.01
  initial_std: 1.0
  max_grad_norm: 1.0
  clip_critic_apart: true
