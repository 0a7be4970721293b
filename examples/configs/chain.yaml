trainer:
  max_steps: 150
schedule:
  class_path: Chain
  init_args:
    schedules:
      - class_path: Constant
        init_args:
          warmup: 20
          length: 50
      - class_path: Linear
        init_args:
          end_factor: 0.1
