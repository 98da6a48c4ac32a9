# @package _global_
# Omniglot, 20-way 5-shot, with the MAML paper's network and step counts.
defaults:
  - omniglot_20w1s

data:
  shots: 5
