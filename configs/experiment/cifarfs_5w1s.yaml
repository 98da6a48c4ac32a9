# @package _global_
# CIFAR-FS, 5-way 1-shot, with the MAML paper's miniImageNet settings. Not run on the real set.
defaults:
  - miniimagenet_5w1s
  - override /data: cifarfs
