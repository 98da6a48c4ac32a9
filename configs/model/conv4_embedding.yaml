# A Conv4 whose features suit prototypes: it keeps the image's edges, and ends without a ReLU.
_target_: metalearn.models.Conv4
channels: ${suggested.channels}
downsample: pool_first
final_relu: false
norm: ${suggested.batch_norm}
