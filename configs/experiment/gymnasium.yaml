# @package _global_
# Your own environments: data.make_env=MODULE.FUNCTION.
defaults:
  - override /data: gymnasium
  - override /model: policy
  - override /scheduler: cosine
  - override /algorithm: maml_trpo

model:
  hidden: [64, 64]
  activation: tanh
suggested:
  lr: 0.5
  meta_batch: 16
  rollouts: 10
  estimator: ratio
  max_kl: 0.02
trainer:
  steps: 100
  log_every: 1
  validate_every: 10
  checkpoint_every: 10
  val_tasks: 20
  test_tasks: 100
  monitor: return
  compare_finetune: true
