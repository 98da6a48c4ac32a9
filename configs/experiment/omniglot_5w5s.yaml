# @package _global_
# Omniglot, 5-way 5-shot, with the MAML paper's network and step counts.
defaults:
  - omniglot_5w1s

data:
  shots: 5
