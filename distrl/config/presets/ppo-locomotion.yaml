# Legged robots: EnvPool's Go1, or with env=... a task of Isaac Lab or mjlab. The Go1 needs the envpool extra.
env: envpool:Go1JoystickFlatTerrain-v1
steps: 100_000_000
network:
  hidden: [512, 256, 128]
  activation: elu
ppo:
  rollout_length: 24
  batch_size: 98304 # 4,096 environments, unless the simulator or envs_per_actor sets their number
  epochs: 5
  minibatch_size: 24576
  max_lag: 0
  learning_rate: 1e-3
  desired_kl: 0.01
  entropy_weight: 0.01
  initial_std: 1.0
  max_grad_norm: 1.0
  clip_critic_apart: true
