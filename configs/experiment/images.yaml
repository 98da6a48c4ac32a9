# @package _global_
# Your own drawings or symbols, with a small network that is trained from scratch.
defaults:
  - override /data: images
  - override /model: conv4_small
  - override /scheduler: warmup_cosine
  - override /algorithm: protomaml

suggested:
  lr: 0.1
  gentle_lr: 0.01
  context_lr: 10.0
  batch_norm: support
  learn_scale: true
  learn_rates: true
  meta_batch: 2
trainer:
  steps: 1000
  clip_norm: 10.0
  log_every: 10
  validate_every: 100
  checkpoint_every: 100
  val_tasks: 50
  test_tasks: 200
  compare: true
