# @package _global_
# Your own Gymnasium environments.
defaults:
  - override /data: gymnasium
  - override /model: policy
  - override /scheduler: cosine
  - override /algorithm: maml_trpo

model:
  hidden: [64, 64]
  activation: tanh
suggested:
  lr: 1.0
  meta_batch: 16
  rollouts: 10
  estimator: ratio
  eval_rollouts: 20
  entropy_bonus: 0.1
  max_kl: 0.02
  fisher_damping: 0.01  # a confident policy's KL no longer bounds the step
trainer:
  steps: 60
  log_every: 1
  validate_every: 20
  checkpoint_every: 10
  val_tasks: 40
  test_tasks: 100
  monitor: return
  compare_finetune: true
