# @package _global_
# ProtoNet on Omniglot, with its paper's network and 60 training ways. Augmentation and a schedule
# stand in for its long training.
defaults:
  - override /data: omniglot
  - override /model: conv4
  - override /optimizer: adamw
  - override /scheduler: warmup_cosine
  - override /algorithm: protonet

data:
  ways: 5
  shots: 1
  train_ways: 60
  mirror: true
  jitter: 0.7
suggested:
  meta_batch: 1
  adam_lr: 0.01
  weight_decay: 0.05
  distance_scale: 0.1
trainer:
  steps: 9000
  validate_every: 9000  # near 99%, noise would pick an earlier and worse checkpoint
  val_tasks: 1000
  test_tasks: 5000
