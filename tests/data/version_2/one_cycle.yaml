cooldown:
  class_path: lightning_lr.Cooldown
  init_args:
    end_factor: 0.0
    length: 2
    shape: 1-sqrt
    stop: true
    trigger_file: null
    when: request
plateau: null
schedule:
  class_path: lightning_lr.OneCycle
  init_args:
    base_factor: 0.04
    end_factor: 4.0e-06
    end_value: null
    length: 100%
    rise: 30%
    shape: cosine
    start_factor: 0.0
    start_value: null
    three_phase: false
    warmup: 0
    warmup_shape: linear
schedule_options:
  budget: null
  groups: null
  hyperparameter: lr
  interval: null
  log: true
  new_group_warmup: 0
  on_change: smooth
  optimizer: null
  peak: null
  replace_scheduler: false
  scale_file: null
  total_steps: null
