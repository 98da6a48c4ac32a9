# @package _global_
algorithm:
  _target_: metalearn.ProtoNet
  scale: ${suggested.distance_scale}
  learn_scale: ${suggested.learn_scale}
suggested:
  batch_norm: tracked
