# Packs rectangles into a bin, with ranked rewards. alphazero.ranked_rewards=false trains on the raw ones.
env: distrl/BinPacking-v0
algorithm: alphazero
steps: 100_000
alphazero:
  ranked_rewards:
    priming_episodes: 250
    best_return: 1
