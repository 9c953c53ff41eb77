# distrl train examples/tensor_cartpole.yaml
env: examples.tensor_cartpole:TensorCartPole
envs_per_actor: 256
steps: 300_000
