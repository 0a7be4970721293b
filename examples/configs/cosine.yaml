trainer:
  max_epochs: 4
schedule:
  class_path: Cosine
  init_args:
    warmup: 5%
    end_value: 0.0001
