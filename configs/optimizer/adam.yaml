_target_: torch.optim.Adam
lr: 0.001
weight_decay: 0.0
