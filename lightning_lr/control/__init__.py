"""Progress, plateau, cooldown, changes of plan and events: all the state, in plain values."""
