# @package _global_
# Omniglot, 5-way 1-shot, within ten minutes on two cores, and not transductive: second-order
# ProtoMAML on large augmented tasks whose classes are hard to tell apart.
defaults:
  - override /data: omniglot
  - override /model: conv4_drawings
  - override /optimizer: muon
  - override /scheduler: warmup_cosine
  - override /algorithm: protomaml

data:
  ways: 5
  shots: 1
  train_ways: 64
  train_group_size: 16
  mirror: true
  jitter: 0.7
suggested:
  lr: 0.4
  gentle_lr: 0.01
  context_lr: 40.0
  meta_batch: 1
  adam_lr: 0.02
  weight_decay: 0.05
  batch_norm: tracked
  channels: [32, 64, 128, 128]
  distance_scale: 0.0125
  learn_scale: true
  learn_rates: true
  adapt: [body.3.*, head.*]  # the three blocks before then run once, and need no second derivative
trainer:
  steps: 4000
  clip_norm: 10.0
  validate_every: 4000  # near 99%, noise would pick an earlier and worse checkpoint
  val_tasks: 500
  test_tasks: 5000
