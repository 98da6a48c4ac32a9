_target_: torch.optim.lr_scheduler.StepLR
step_size: 10000
gamma: 0.5
