trainer:
  max_epochs: 4
schedule:
  class_path: Constant
  init_args:
    warmup: 20
plateau:
  monitor: val_acc
  mode: max
  factor: 0.5
  patience: 1
