seed_everything: 0
ckpt_path: last # The first run finds no checkpoint, and starts afresh.
schedule:
  class_path: Linear
  init_args:
    warmup: 10%
schedule_options:
  peak: auto
  budget: 60k tokens
trainer:
  max_epochs: -1
  devices: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  callbacks:
    - class_path: DivergenceRecovery
    - class_path: ModelCheckpoint
      init_args:
        dirpath: pretrained_run
        every_n_train_steps: 20
        save_last: true
