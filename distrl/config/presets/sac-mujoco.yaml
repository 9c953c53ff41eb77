# MuJoCo locomotion with SAC, for any of its tasks: add env=Humanoid-v5. Needs the mujoco extra.
env: HalfCheetah-v5
algorithm: sac
steps: 100_000
eval_every: 25_000
envs_per_actor: 2
network:
  hidden: [128, 128]
ddpg:
  batch_size: 128
  updates_per_step: 2
  initial_temperature: 0.03
  warmup_steps: 5_000
  correlation_time: 2
  continuing: {pessimism: 0, entropy_change: -1, early_entropy: 2.05}
