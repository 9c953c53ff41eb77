# MuJoCo locomotion with DDPG, or with algorithm=td3 or algorithm=sac. Needs the mujoco extra.
env: HalfCheetah-v5
algorithm: ddpg
steps: 1_000_000
eval_every: 50_000
ddpg:
  batch_size: 128
  warmup_steps: 10_000
