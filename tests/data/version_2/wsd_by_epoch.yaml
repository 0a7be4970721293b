cooldown: null
plateau: null
schedule:
  class_path: lightning_lr.WSD
  init_args:
    decay: 50%
    decay_shape: 1-sqrt
    end_factor: 0.0
    end_value: null
    length: 100%
    start_factor: 0.0
    start_value: null
    warmup: 0
    warmup_shape: linear
schedule_options:
  budget: null
  groups: null
  hyperparameter: lr
  interval: epoch
  log: true
  new_group_warmup: 0
  on_change: follow
  optimizer: null
  peak: null
  replace_scheduler: false
  scale_file: null
  total_steps: null
