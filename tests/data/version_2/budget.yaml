cooldown: null
plateau: null
schedule:
  class_path: lightning_lr.Linear
  init_args:
    end_factor: 0.0
    end_value: null
    length: 100%
    start_factor: 0.0
    start_value: null
    warmup: 0
    warmup_shape: linear
schedule_options:
  budget: 12 samples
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
