cooldown: null
plateau: null
schedule:
  class_path: lightning_lr.compat.detectron.WarmupMultiStepLR
  init_args:
    gamma: 0.1
    last_epoch: -1
    milestones:
    - 3.0
    - 6.0
    warmup_epochs: 2.0
    warmup_factor: 0.001
    warmup_method: linear
schedule_options:
  budget: null
  groups: null
  hyperparameter: lr
  interval: null
  log: true
  new_group_warmup: 0
  on_change: follow
  optimizer: null
  peak: null
  replace_scheduler: false
  scale_file: null
  total_steps: null
