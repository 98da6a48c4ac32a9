# @package _global_
# Omniglot, 5-way 1-shot, with the MAML paper's network and step counts.
defaults:
  - override /data: omniglot
  - override /model: conv4_strided

data:
  ways: 5
  shots: 1
suggested:
  default_norm: transductive  # the paper's protocol: a task's queries are normalised together
  lr: 0.4
  gentle_lr: 0.1
  context_lr: 40.0
  steps: 1
  eval_steps: 3
  meta_batch: 32
  ample_shots: 10
trainer:
  steps: 60000
  log_every: 10
