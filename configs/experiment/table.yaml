# @package _global_
# Your own table, with a few rows for each of many customers, devices or places.
defaults:
  - override /data: table
  - override /algorithm: alpaca
  - override /scheduler: cosine

suggested:
  lr: 0.03
  gentle_lr: 0.03
  steps: 5
  batch_norm: support
  meta_batch: 16
  skip: true
  adam_lr: 0.005
  weight_decay: 1.0
trainer:
  steps: 1000
  clip_norm: 10.0
  validate_every: 50
  checkpoint_every: 50
  val_tasks: 200
  test_tasks: 500
  compare: true
  final_fit: true
