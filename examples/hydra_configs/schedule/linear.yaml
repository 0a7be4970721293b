_target_: lightning_lr.Linear
warmup: 6
end_factor: null
