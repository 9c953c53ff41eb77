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
  batch_size: 1024
  minibatch_size: 256
  epochs: 4
  learning_rate: {start: 2.5e-4, end: 0}
  clip_range: 0.1
  gae_lambda: 0.95
