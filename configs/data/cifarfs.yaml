defaults:
  - miniimagenet
  - _self_

root: ${oc.env:METALEARN_DATA,data}/cifarfs
size: 32
