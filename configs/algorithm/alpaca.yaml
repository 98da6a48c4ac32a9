# @package _global_
defaults:
  - override /optimizer: adamw

algorithm:
  _target_: metalearn.ALPaCA
  prior_scale: ${suggested.prior_scale}
  steps: 0  # gradient steps after the closed form
  eval_steps: null
  lr: ${suggested.lr}  # of those steps
  first_order: false
  loss: null  # a function's import path; null: cross-entropy for classes, else mean squared error
