# @package _global_
# Omniglot, 5-way 1-shot, with the MAML paper's network and step counts.
defaults:
  - override /data: omniglot
  - override /model: conv4_strided

data:
  ways: 5
  shots: 1
algorithm:
  lr: 0.4
  steps: 1
  eval_steps: 3
optimizer:
  lr: 0.001
trainer:
  steps: 60000
  meta_batch: 32
  log_every: 10
