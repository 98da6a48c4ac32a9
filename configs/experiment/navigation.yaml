# @package _global_
# 2D navigation: the MAML paper's tasks, policy and numbers of episodes, with a tuned inner loop.
defaults:
  - override /data: navigation
  - override /model: policy
  - override /scheduler: cosine
  - override /algorithm: maml_trpo

suggested:
  lr: 0.3
  eval_steps: 3
  meta_batch: 20
  rollouts: 20
  eval_rollouts: 40
  estimator: ratio
  bootstrap: false
  entropy_penalty: 2.5
  start_weight: 0.3
  extra_step_scale: 0.15
  extra_step_decay: 0.3
  max_kl: 0.03
  fisher_stride: 10
trainer:
  steps: 100
  log_every: 1
  validate_every: 20
  checkpoint_every: 10
  val_tasks: 40
  test_tasks: 400
  monitor: return
  compare_finetune: true
