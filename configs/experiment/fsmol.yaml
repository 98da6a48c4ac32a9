# @package _global_
# The assays of FS-Mol, from count fingerprints.
defaults:
  - override /data: fsmol
  - override /algorithm: alpaca
  - override /scheduler: warmup_cosine

model:
  hidden: [512, 256]
  dropout: 0.25
suggested:
  skip: true
  prior_scale: 8.0  # few of the counts are not zero
  adam_lr: 0.001
  weight_decay: 0.1
  batch_norm: support
  meta_batch: 16
trainer:
  steps: 8000
  clip_norm: 10.0
  validate_every: 4000
  checkpoint_every: 500
  val_tasks: 780
  test_tasks: 1570  # about ten draws from each assay
  monitor: delta_auprc
  monitor_mode: max
