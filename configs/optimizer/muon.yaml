_target_: metalearn.Muon
lr: ${suggested.adam_lr}
weight_decay: ${suggested.weight_decay}
