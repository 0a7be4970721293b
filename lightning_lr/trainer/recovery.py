"""Lightning does not run a validation that was due, or cut short, when the checkpoint was saved."""

from lightning.pytorch import Trainer

from lightning_lr.trainer import neighbours
from lightning_lr.trainer.fit import Fit
from lightning_lr.trainer.messages import say
from lightning_lr.trainer.metrics import validates


def recover_readings(trainer: Trainer, fits: list[Fit]) -> None:
    reading = [fit for fit in fits if not fit.controller.ignores_readings]
    owed = [(fit, fit.feed) for fit in reading if fit.feed is not None and fit.loop.due]
    lost = next((fit for fit, _ in owed if fit.loop.due == "validation"), None)
    if lost is not None and validates(trainer):
        say(f"Running the validation that was due at step {trainer.global_step}, for the plateau rule.")
        neighbours.validate_aside(trainer, lost.loop.due_epoch)
    for fit, feed in owed:
        if fit.loop.due or (feed.waiting and fit.loop.metric_may_come_late):
            feed.report_missed(fit.controller.state.step)
    for fit in fits:
        fit.loop.due = None
