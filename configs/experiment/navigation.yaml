# @package _global_
# 2D navigation, with the MAML paper's protocol.
defaults:
  - override /data: navigation
  - override /model: policy
  - override /algorithm: maml_trpo

suggested:
  lr: 0.5
  eval_steps: 3
  meta_batch: 20
  rollouts: 20
  eval_rollouts: 40
trainer:
  steps: 100
  log_every: 1
  validate_every: 10
  checkpoint_every: 10
  val_tasks: 40
  test_tasks: 200
  monitor: return
  compare_finetune: true
