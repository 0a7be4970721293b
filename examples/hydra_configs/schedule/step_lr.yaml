_target_: torch.optim.lr_scheduler.StepLR
_partial_: true
step_size: 30
gamma: 0.5
