defaults:
  - auto
  - _self_

name: compiled
