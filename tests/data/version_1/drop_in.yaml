cooldown: null
plateau: null
schedule:
  class_path: lightning_lr.compat.detectron.WarmupMultiStepLR
  init_args:
    gamma: 0.1
    last_epoch: -1
    milestones:
    - 3
    - 6
    warmup_epochs: 2
    warmup_factor: 0.001
    warmup_method: linear
schedule_options:
  groups: null
  hyperparameter: lr
  interval: null
  log: true
  new_group_warmup: 0
  on_change: follow
  optimizer: null
  total_steps: null
