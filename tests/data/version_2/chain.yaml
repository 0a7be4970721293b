cooldown: null
plateau:
  class_path: lightning_lr.Plateau
  init_args:
    cooldown: 0
    factor: 0.1
    max_cuts: null
    min_factor: 0.0
    min_lr: 0.0
    mode: min
    monitor: val_loss
    patience: 0
    restore_best: false
    strict: true
    threshold: 0.0001
    threshold_mode: rel
    window: 1
schedule:
  class_path: lightning_lr.Chain
  init_args:
    continuous: false
    length: null
    schedules:
    - class_path: lightning_lr.Constant
      init_args:
        length: 4
        start_factor: 0.0
        start_value: null
        warmup: 2
        warmup_shape: linear
    - class_path: lightning_lr.Cosine
      init_args:
        end_factor: 0.0
        end_value: null
        length: 100%
        start_factor: 0.0
        start_value: null
        warmup: 0
        warmup_shape: linear
    start_factor: 0.0
    start_value: null
    warmup: 0
    warmup_shape: linear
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
