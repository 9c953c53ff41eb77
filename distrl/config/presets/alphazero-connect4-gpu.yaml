# Connect Four with a residual network, for one GPU that the learner and the actors share.
env: distrl/ConnectFour-v0
algorithm: alphazero
steps: 10_000_000
actors: 4 # while one walks its trees or makes its moves, the GPU serves the others
envs_per_actor: 1024
actor_device: auto
precision: auto
network:
  encoder: board
  blocks: 6
  channels: 128
alphazero:
  gumbel_scale: 0.2
  random_moves: 0.08
  value_lambda: 0.8
  rollout_length: 4
  replay_size: 1_000_000
  batch_size: 1024
  updates_per_step: 0.004
  learning_rate: {start: 1e-3, end: 3e-5}
eval_every: 2_000_000 # an actor plays these games on its CPU
eval_episodes: 20
eval_opponent: rollout
