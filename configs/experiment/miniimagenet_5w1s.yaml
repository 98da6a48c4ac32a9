# @package _global_
# miniImageNet, 5-way 1-shot, with the MAML paper's miniImageNet settings. Not run on the real set.
defaults:
  - override /data: miniimagenet
  - override /model: conv4

data:
  shots: 1
suggested:
  default_norm: transductive  # the paper's protocol: a task's queries are normalised together
  channels: 32
  lr: 0.05  # the paper's 0.01, on a loss that is summed over the ways
  gentle_lr: 0.05
  context_lr: 10.0
  steps: 5
  eval_steps: 10
  meta_batch: 4
  ample_shots: 10
trainer:
  steps: 60000
  clip_value: 10.0
  log_every: 10
