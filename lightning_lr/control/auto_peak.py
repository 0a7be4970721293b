"""`AutoPeak`: the options of the peak search that a fit runs by itself."""

import re
from typing import Any

from lightning_lr.schedules import checks
from lightning_lr.schedules.choices import Mode
from lightning_lr.schedules.lengths import Length, normalize
from lightning_lr.schedules.value import Value, is_form, is_hydra_node


class AutoPeak(Value):
    """Lets `fit` search for the peak rate before it trains. `peak="auto"` is short for `peak=AutoPeak()`.

    A resumed run makes no search, and keeps the peak that was found.

    Args:
        monitor: The logged metric that scores a trial. By default that of the plateau rule, else of `EarlyStopping`
            or `ModelCheckpoint`, else the validation loss, else the training loss.
        mode: "min" or "max": the direction in which the metric is better. By default it follows from the metric.
        cost: The limit on the work of the search: a share of the run, steps, epochs or an amount in the unit of the
            rule's budget. "auto" is 4,000 steps, but at least 25% and at most 100% of the run.
        low: No lower peak is tried or chosen.
        high: No higher peak is tried or chosen.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import AutoPeak, Linear, ScheduleCallback
        >>> from lightning_lr.demo import DemoModel
        >>> rule = ScheduleCallback(Linear(warmup="5%"), peak=AutoPeak("val_loss", cost="50%"))
        >>> trainer = Trainer(max_epochs=1, callbacks=[rule], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(DemoModel(lr=1e-3, batches=640))  # doctest: +ELLIPSIS
        peak ...
        >>> rule.peak_search.cost <= 320
        True
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: Mode | None = None,
        cost: Length = "auto",
        *,
        low: float | None = None,
        high: float | None = None,
    ) -> None:
        if monitor is not None and (not isinstance(monitor, str) or not monitor.strip()):
            raise ValueError(f'monitor={checks.brief(monitor)} is not valid: name a metric, such as "val_loss".')
        self.monitor = monitor
        self.mode = None if mode is None else checks.choice("mode", mode, Mode)
        if monitor is None and self.mode == "max":
            raise ValueError('mode="max" needs a monitor=, and none was given: name the metric, such as "val_acc".')
        if _is_auto(cost) or (share_of(cost) or 0) > 1:  # Other lengths cannot be more than the whole run.
            self.cost: Length = str(cost).strip().lower()
        else:
            self.cost = normalize("cost", cost, positive=True)
        self.low = None if low is None else checks.number("low", low, above=0)
        self.high = None if high is None else checks.number("high", high, above=0)
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ValueError(f"low={self.low:g} is above high={self.high:g}: swap them.")


def share_of(cost: object) -> float | None:
    """Return the share of the run that a cost such as "200%" stands for, or None if it is no percentage."""
    match = re.fullmatch(r"\s*(\d{1,4}(\.\d{1,20})?)\s*%\s*", cost) if isinstance(cost, str) else None
    return None if match is None else float(match[1]) / 100


def as_peak(given: Any) -> float | AutoPeak | None:
    """Check the `peak` option of a rule."""
    if given is None or isinstance(given, AutoPeak):
        return given
    if _is_auto(given):
        return AutoPeak()
    if is_form(given) or is_hydra_node(given):
        return AutoPeak.from_dict(given)
    try:
        return checks.number("peak", given, above=0)
    except ValueError as error:
        raise ValueError(f'{error} Or give "auto", to search for it.') from None


def _is_auto(given: object) -> bool:
    return isinstance(given, str) and given.strip().lower() == "auto"
