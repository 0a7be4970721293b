defaults:
  - schedule: linear
  - _self_

trainer:
  max_epochs: 2
  devices: 1

rule:
  _target_: lightning_lr.ScheduleCallback
  schedule: ${schedule}
  peak: null
  interval: null
  total_steps: -1
