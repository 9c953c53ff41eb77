# MuJoCo locomotion: HalfCheetah-v5, Hopper-v5, Walker2d-v5. Needs the mujoco extra.
env: HalfCheetah-v5
steps: 1_000_000
# At 0.99 Hopper often learns to hop fast and fall.
gamma: 0.993
ppo:
  learning_rate: {start: 4e-4, end: 1e-5}
