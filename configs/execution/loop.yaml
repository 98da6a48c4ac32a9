defaults:
  - auto
  - _self_

name: loop
