# @package _global_
# A half cheetah that must run forwards or backwards, and is not told which.
defaults:
  - gymnasium
  - _self_

data:
  make_env: metalearn.rl.cheetah_direction
  horizon: 100
suggested:
  lr: 0.2
  meta_batch: 20
  rollouts: 10
  estimator: ratio
  discount: 0.95
  max_kl: 0.02
  eval_rollouts: null
  fisher_damping: 1.0e-5
  fisher_stride: 5
trainer:
  steps: 150
  validate_every: 30
  checkpoint_every: 10
  val_tasks: 16
  test_tasks: 40
