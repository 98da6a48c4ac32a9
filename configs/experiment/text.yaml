# @package _global_
# Your own texts: data.root=TABLE. It learns an adapter on a frozen pretrained model.
defaults:
  - override /data: text
  - override /model: pretrained
  - override /scheduler: warmup_cosine
  - override /algorithm: r2d2

data:
  max_ways: 20
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  tune: 0  # 1 also trains the backbone's last block, which is far slower
  adapter: true
suggested:
  adam_lr: 0.002
  meta_batch: 1
trainer:
  steps: 1000
  clip_norm: 10.0
  log_every: 10
  validate_every: 100
  checkpoint_every: 100
  val_tasks: 50
  test_tasks: 200
  compare: true
  final_fit: true
