# @package _global_
# Meta-Curvature on 5-shot sinusoids, scored after one step. For 10-shot, add data.shots=10.
defaults:
  - sinusoid_maml
  - override /algorithm: metacurvature

data:
  train_shots: null
suggested:
  lr: 0.01
  eval_steps: null
