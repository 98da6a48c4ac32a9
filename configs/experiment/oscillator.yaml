# @package _global_
# A physics-informed network for damped oscillators. balancing=none gives fixed, equal weights.
defaults:
  - override /data: oscillator
  - override /scheduler: cosine
  - override /balancing: gradnorm

model:
  activation: tanh
algorithm:
  objective: metalearn.tasks.Oscillators.objective
  lr: 0.003
  steps: 3
optimizer:
  lr: 0.005
trainer:
  steps: 2000
  meta_batch: 16
  clip_norm: 10.0
