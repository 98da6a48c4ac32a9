# For light strokes on black. It centres and scales each drawing, and keeps a finer last grid.
defaults:
  - conv4_embedding
  - _self_
centre: true
final_pool: false
