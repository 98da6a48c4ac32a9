_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: ${trainer.steps}
eta_min: 0.0
