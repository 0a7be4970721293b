"""`Cooldown`: a closing fall from whatever value is in use."""

import os

from lightning_lr.control.adjustments.cooling import Cooling
from lightning_lr.control.plan import Place
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import check_geometric
from lightning_lr.schedules.choices import DecayShape, When
from lightning_lr.schedules.curves import Level
from lightning_lr.schedules.lengths import Length, normalize, parse
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.span import Span
from lightning_lr.schedules.value import Value


class Cooldown(Value):
    """Ends a run: the rate falls from the value in use, and then the Trainer stops.

    Args:
        length: How long the fall takes. Under a budget, in its unit or percent. For a deadline, a share of
            max_time, or a time such as "10min".
        when: What starts it: a "request" by call or file, a "resume" from a checkpoint, a "plateau", the
            "deadline" that max_time sets, or an "early_stop" by `EarlyStopping`. For that last one, a percentage is
            a share of the steps so far, and the cooldown ends with the Trainer's limit if that comes first.
        shape: "1-sqrt", "linear", "cosine" or "exponential".
        end_factor: Where it ends, as a share of the value that it started from.
        stop: Whether the Trainer stops at the end. Otherwise the end value is held.
        trigger_file: A file whose appearance requests the cooldown.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import Cooldown, Plateau, ScheduleCallback
        >>> from lightning_lr.demo import DemoModel
        >>> rule = ScheduleCallback(plateau=Plateau(patience=2), cooldown=Cooldown("1ep", when="plateau"))
        >>> trainer = Trainer(max_epochs=5, callbacks=[rule], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(DemoModel())
    """

    def __init__(
        self,
        length: Length,
        *,
        when: When = "request",
        shape: DecayShape = "1-sqrt",
        end_factor: float = 0.0,
        stop: bool = True,
        trigger_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self.when = checks.choice("when", when, When)
        self.length = normalize("length", length, positive=True)
        if self.when == "deadline" and parse(self.length).unit not in ("%", "s"):
            raise ValueError(
                f'length={length!r} does not suit when="deadline": give a share of max_time ("10%"), '
                'or a time ("10min", "2h").'
            )
        self.shape = checks.choice("shape", shape, DecayShape)
        self.end_factor = checks.number("end_factor", end_factor, at_most=1)
        check_geometric("shape", self.shape, "end", Level(self.end_factor))
        self.stop = checks.flag("stop", stop)
        if trigger_file is not None and self.when != "request":
            raise ValueError(f'trigger_file has no effect with when={self.when!r}: use when="request".')
        if trigger_file is not None and not isinstance(trigger_file, str | os.PathLike):
            raise ValueError(f"trigger_file={checks.brief(trigger_file)} is not valid: give a path.")
        self.trigger_file = None if trigger_file is None else os.fspath(trigger_file)

    def _steps(self, run: Run, step: int) -> int:
        """Return the length in steps, for a start at `step`.

        With no known run length, a share is of the steps so far.
        """
        size, unit = parse(self.length)
        length = f"{size}ep" if unit == "" and run.interval == "epoch" else self.length
        whole = step if run.total_steps is None or self.when == "early_stop" else run.total_steps
        return int(max(Span(Run(epoch_sizes=run.epoch_sizes), whole, None, start=step).ticks(length), 1))

    def _from(self, values: dict[Place, float], step: float, length: float, second: float | None = None) -> Cooling:
        """Return this cooldown as it starts from `values`.

        With `second`, its length is in seconds from that time on.
        """
        return Cooling(int(step), length, self.shape, self.end_factor, self.stop, values, second)

    def _amount(self, run: Run, consumed: float) -> float:
        """Return the length in the unit of the run's budget, for a start after that much of it."""
        size, unit = parse(self.length)
        if unit == "%" and self.when == "early_stop":
            return float(size) * consumed / 100
        return Span.of(run).ticks(self.length)

    def _seconds(self, max_time: float) -> float:
        size, unit = parse(self.length)
        return float(size) * (max_time / 100 if unit == "%" else 1)
