# Learns never to lose at Tic-tac-toe, in under a minute.
env: distrl/TicTacToe-v0
algorithm: alphazero
steps: 200_000
eval_opponent: rollout:100
network:
  hidden: [128, 128]
alphazero:
  random_moves: 0.3 # so that it also meets the positions that only a bad opponent leads to
  learning_rate: {start: 3e-3, end: 1e-4}
