# @package _global_
model:
  _target_: metalearn.models.Pretrained
  name: timm/resnet18.a1_in1k  # or torchvision/MODEL, a Hugging Face repository, or a folder
  tune: 1  # the last blocks that are not frozen, or all
  norm: frozen
suggested:
  adam_lr: 0.0001  # a higher one would undo the pretraining
  views: 2  # so that the frozen layers run twice for each image, and not at every draw
