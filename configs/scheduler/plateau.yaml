# Stepped at each validation, on its loss.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.5
patience: 5
