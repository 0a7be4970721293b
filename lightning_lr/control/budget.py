"""`Budget`: a run's length in samples, tokens or time."""

from collections.abc import Callable
from typing import Any

from lightning_lr.schedules import checks, functions
from lightning_lr.schedules.lengths import BUDGET_UNITS, normalize, parse
from lightning_lr.schedules.value import Value, as_value


class Budget(Value):
    """The length of a run in samples, tokens or time.

    The schedule follows the amount consumed instead of the steps, and the run ends when the budget is spent.

    Args:
        amount: A number and a unit: "80 samples", "10B tokens", "90min" or "8h".
        count: Takes a batch, and returns its samples or tokens as a number or a tensor. By default the samples
            are the batch's size, where that is plain. Tokens are the sum of `attention_mask`, else the size of
            `input_ids`, else that of the batch's first integer tensor.

    Raises:
        ValueError: If the amount has no such unit, or `count` is not a function.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import Budget, Linear, ScheduleCallback
        >>> from lightning_lr.demo import DemoModel
        >>> rule = ScheduleCallback(Linear(), budget=Budget("1k tokens", count=lambda batch: 100))
        >>> trainer = Trainer(max_epochs=-1, callbacks=[rule], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(DemoModel())
        >>> trainer.global_step
        10
    """

    def __init__(self, amount: str, *, count: Callable[[Any], Any] | None = None) -> None:
        try:
            unit = parse(amount, "budget").unit
        except ValueError as error:
            if "is not a length" not in str(error):
                raise
            unit = ""
        if unit not in BUDGET_UNITS:
            raise ValueError(
                f'budget={checks.brief(amount)} needs a number and a unit, as in "80 samples", "10B tokens", "90min" '
                'or "8h". For steps or epochs, use the Trainer\'s max_steps or max_epochs.'
            )
        self.amount = normalize("budget", amount, positive=True)
        if count is not None and (unit == "s" or not (callable(count) or isinstance(count, str))):
            raise ValueError(f"count={checks.brief(count)} must be a function of the batch, for samples or tokens.")
        self.count = None if count is None else functions.remember(count)
        self._unit = BUDGET_UNITS[unit]

    @property
    def _total(self) -> float:
        size = parse(self.amount).size
        return int(size) if size == size.to_integral_value() else float(size)


def as_budget(given: Any) -> Budget | None:
    return Budget(given) if isinstance(given, str | int | float) else as_value(Budget, given)  # type: ignore[arg-type]
