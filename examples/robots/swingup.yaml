# distrl train examples/robots/swingup.yaml
# Swings a pole up and balances it, in mjlab. The best return is below 10.
env: examples.robots.mjlab_task:make
env_args:
  task: Mjlab-Cartpole-Swingup
  seconds: 10
envs_per_actor: 256
steps: 1_000_000
network:
  activation: elu
ppo:
  initial_std: 1.0
