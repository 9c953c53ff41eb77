# Swings Pendulum-v1 up with DDPG. algorithm=td3 and algorithm=sac work too.
env: Pendulum-v1
algorithm: ddpg
steps: 20_000
gamma: 0.98
eval_every: 2000
