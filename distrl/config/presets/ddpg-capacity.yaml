# What `distrl capacity` trains with: DDPG on a channel's beliefs, with its exact model.
env: distrl.envs.channels:Channel-v0
env_args:
  channel: trapdoor
  random_start: true
algorithm: ddpg
steps: 500_000
gamma: 0.99
normalize_observations: false
envs_per_actor: 64
deterministic: true # which means one CPU thread; the network is too small for more
eval_every: 100_000
network:
  hidden: [64, 64]
ddpg:
  model: distrl.envs.channels.model:ChannelModel
  average_reward: true
  batch_size: 128
  updates_per_step: 0.03125
  warmup_steps: 6400
  rollout_length: 32
  replay_size: 100_000
  learning_rate: {start: 1e-3, end: 1e-5}
  tau: 0.05
  noise:
    sigma: {start: 0.1, end: 0.005}
