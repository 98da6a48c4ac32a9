# @package _global_
# A half cheetah that must run forwards or backwards, and is not told which.
defaults:
  - gymnasium
  - _self_

data:
  make_env: metalearn.rl.cheetah_direction
  horizon: 100
suggested:
  lr: 0.1
  meta_batch: 20
  rollouts: 10
trainer:
  steps: 300
  validate_every: 25
  checkpoint_every: 25
  val_tasks: 20
  test_tasks: 40
