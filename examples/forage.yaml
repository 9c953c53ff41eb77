# distrl train examples/forage.yaml
env: examples.forage:Forage
env_args:
  size: 5
steps: 40_000
gamma: 0.95
rewards:
  picked: {weight: 0.5, gamma: 0.9} # info["picked"] helps learning, and stays out of the reported return
