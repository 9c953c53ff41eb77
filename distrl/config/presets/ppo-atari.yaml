# Atari with the standard preprocessing: env=atari:Breakout picks a game. Needs the atari extra.
env: atari:Pong
steps: 10_000_000
precision: auto
# The simulator already gives grey 84x84 frames; the first two serve a raw id such as ALE/Pong-v5.
connectors: [grayscale, {resize: {size: 84}}, clip_reward]
views:
  obs: "-3:0"
network:
  encoder: nature_cnn
  encoder_width: 512
  hidden: []
ppo:
  rollout_length: 32
  batch_size: 2048 # so 64 environments, which keep a GPU machine's cores busy
  minibatch_size: 256
  epochs: 4
  learning_rate: {start: 5e-4, end: 0}
  clip_range: 0.2
  gae_lambda: 0.95
