defaults:
  - auto
  - _self_

name: batched
