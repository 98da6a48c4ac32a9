# @package _global_
defaults:
  - override /optimizer: trust_region

algorithm:
  _target_: metalearn.rl.MAMLTRPO
  lr: ${suggested.lr}
  steps: ${suggested.steps}
  eval_steps: ${suggested.eval_steps}
  rollouts: ${suggested.rollouts}
  eval_rollouts: ${suggested.eval_rollouts}
  estimator: score  # score | ratio | dice
  e_maml: 0.0
  learn_rates: false
  discount: 0.99
  gae_lambda: 1.0
  fisher_stride: 1
