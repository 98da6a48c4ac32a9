# @package _global_
# Omniglot, 20-way 1-shot, with the MAML paper's network and step counts.
defaults:
  - omniglot_5w1s

data:
  ways: 20
suggested:
  steps: 5
  eval_steps: null
  meta_batch: 16
