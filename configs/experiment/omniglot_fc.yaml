# @package _global_
# Omniglot, 5-way 1-shot, with the fully connected network.
defaults:
  - omniglot_5w1s
  - override /model: fc

suggested:
  lr: 0.5
  eval_steps: null
  adam_lr: 0.003
