# @package _global_
# miniImageNet, 5-way 5-shot, with the MAML paper's settings. Not run on the real set.
defaults:
  - miniimagenet_5w1s

data:
  shots: 5
suggested:
  meta_batch: 2
