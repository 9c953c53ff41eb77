# The run that `make deploy` and `make monitor` start when they are given no CONFIG.
env: Acrobot-v1
steps: 5e6
actors: 4
