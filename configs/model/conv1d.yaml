_target_: metalearn.models.SignalNet
channels: [16, 32, 32]
kernel_size: 7
norm: none
