"""Lightning does not run a validation that was due, or cut short, when the checkpoint was saved.

A plateau rule would lose that reading. Seen from Lightning 2.5 to 2.6.6; 2.4 runs it after one batch too many.
"""

from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters.other_callbacks import validates
from lightning_lr.trainer.extra_validation import validate_aside
from lightning_lr.trainer.plateau.monitor import Monitor
from lightning_lr.trainer.reporter import say


def run_it(trainer: Trainer, monitors: list[Monitor]) -> None:
    """Run the validation that was due when the checkpoint was saved. Call it before the first batch."""
    epochs = [monitor.lost_validation for monitor in monitors if monitor.lost_validation is not None]
    validated = bool(epochs) and validates(trainer)
    if validated:
        say(f"Running the validation that was due at step {trainer.global_step}, for the plateau rule.")
        validate_aside(trainer, epochs[0])
    for monitor in monitors:
        monitor.catch_up(validated)
