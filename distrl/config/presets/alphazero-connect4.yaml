# Learns Connect Four by self-play, in about 20 minutes on 2 cores.
env: distrl/ConnectFour-v0
algorithm: alphazero
steps: 4_000_000
eval_every: 250_000
eval_episodes: 50
eval_opponent: rollout
network:
  hidden: [256, 256, 256]
alphazero:
  simulations: 24
  gumbel_scale: 0.2
  random_moves: 0.08 # without them, self-play narrows to a few lines and misses plain threats
  value_lambda: 0.8
  replay_size: 500_000
  learning_rate: {start: 1.5e-3, end: 3e-5}
