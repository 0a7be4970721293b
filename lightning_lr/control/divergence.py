"""Tells an outlier from an ordinary gradient, and a divergence from an ordinary loss. It sees only numbers."""

import math
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any

from lightning_lr.control.fields import Fields

WINDOW = 16  # Steps.
_HIGH_LOSSES = 6  # So many within that many steps are a divergence. Later, units have often died.
_SKIPS_IN_A_ROW = 12

_NORMS_KEPT = 128
_NORMS_IGNORED = 8  # So many of the highest may be outliers. More are the new normal.
_OUTLIER = 4  # Times the highest of the others.
_LEVELS_KEPT = 32
_FIRST_LOSSES = 3
_SAME_RATE = 1.25


def has_risen(rates: list[float], earlier: list[float]) -> bool:
    return any(now > _SAME_RATE * then for now, then in zip(rates, earlier, strict=False))


@dataclass
class Level:
    """One window of losses."""

    step: float
    loss: float  # Their median.
    noise: float  # The median difference between successive ones.
    high: int  # How many were above the limit.
    rates: list[float]


@dataclass
class DivergenceDetector:
    """The recent gradient norms and losses of a run."""

    norms: dict[int, list[float]] = field(default_factory=dict)  # By the optimizer's index.
    first_losses: list[float] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)
    window: list[float] = field(default_factory=list)
    steps_in_window: int = 0
    too_high: list[bool] = field(default_factory=list)  # The latest losses.
    skips_in_a_row: int = 0
    tolerated: float | None = None  # A loss that has turned out to come from hard data.
    rates: list[float] = field(default_factory=list)  # One figure for each rule.
    # Set by a rewind, until a loss shows whether the weights or the data were at fault.
    on_probation: bool = False

    def is_outlier(self, optimizer: int, norm: float) -> bool:
        """Outliers are remembered too, so that a lasting or recurring rise stops being one."""
        recent = self.norms.setdefault(optimizer, [])
        usual = sorted(recent)[-min(_NORMS_IGNORED, len(recent) // 2)] if len(recent) >= _NORMS_IGNORED else 0
        recent[:] = [*recent[1 - _NORMS_KEPT :], norm]
        return 0 < _OUTLIER * usual < norm

    def set_rates(self, rates: list[float]) -> None:
        """A leap, as at a restart, explains higher gradients and losses."""
        if has_risen(rates, self.rates):
            self.norms, self.levels = {}, []
        self.rates = rates

    def forget(self) -> None:
        """The run has changed on purpose, so its past is no guide."""
        self.norms, self.levels, self.window, self.too_high = {}, [], [], []
        self.steps_in_window = self.skips_in_a_row = 0

    def rewind_to(self, step: float) -> None:
        levels = [level for level in self.levels if level.step <= step]
        self.forget()
        self.levels, self.on_probation = levels, True

    @property
    def ceiling(self) -> float:
        """Far worse than the run began. Neither a change of rate nor other data explains that."""
        if len(self.first_losses) < _FIRST_LOSSES:
            return math.inf
        first = median(self.first_losses)
        return first + 9 * max([abs(first), *(level.noise for level in self.levels[-1:])])

    def limit(self, share: float = 1.0) -> float:
        """The highest ordinary loss. Only windows at a rate like the present one, or higher, are a guide."""
        guides = [level for level in self.levels if not has_risen(self.rates, level.rates)]
        if not guides:
            return self.ceiling
        best = min(guides, key=lambda level: level.loss)
        progress = median(self.first_losses) - best.loss
        margin = share * max(4 * best.noise, progress / 3, 0.1 * abs(best.loss))
        return margin + (best.loss if self.tolerated is None else max(best.loss, self.tolerated))

    @property
    def only_skips(self) -> bool:
        return self.skips_in_a_row >= _SKIPS_IN_A_ROW

    def count(self, loss: float | None, skipped: bool) -> str | None:
        """One step, and the reason if the run has diverged. `loss` is None where the module gives none."""
        too_high = loss is not None and loss > self.limit() and (math.isfinite(loss) or not skipped)
        self.too_high = [*self.too_high[1 - WINDOW :], too_high]
        self.skips_in_a_row = self.skips_in_a_row + 1 if skipped else 0
        self.steps_in_window += 1
        if loss is not None and math.isfinite(loss) and not skipped:
            self.window.append(loss)
            self.first_losses = [*self.first_losses, loss][:_FIRST_LOSSES]
        self.on_probation &= loss is not None and too_high and loss <= self.ceiling
        # A loss that often leaps by itself must do so more often still.
        if sum(self.too_high) < _HIGH_LOSSES + min(sum(level.high for level in self.levels) // 6, _HIGH_LOSSES):
            return "update after update had to be skipped" if self.only_skips else None
        if not self.on_probation:
            return f"the loss had blown up to {loss:.4g}"
        self.forget()  # Weights that were healthy do no better, so it is the data.
        self.tolerated, self.on_probation = loss, False
        return None

    def close_window(self, step: float) -> bool:
        """Whether it was healthy."""
        losses, self.window, self.steps_in_window = self.window, [], 0
        calm = not self.skips_in_a_row and not any(self.too_high[-1:])
        if len(losses) < WINDOW // 2:
            return calm and not any(self.too_high)
        noise = median(abs(a - b) for a, b in pairwise(losses))
        level = Level(step, median(losses), noise, sum(self.too_high), self.rates)
        healthy = calm and level.loss <= self.limit(0.5)
        self.levels = [*self.levels[1 - _LEVELS_KEPT :], level]
        return healthy

    def to_dict(self) -> dict[str, Any]:
        return {
            "norms": [[optimizer, list(norms)] for optimizer, norms in self.norms.items()],
            "first_losses": list(self.first_losses),
            "levels": [asdict(level) for level in self.levels],
            "window": list(self.window),
            "steps_in_window": self.steps_in_window,
            "too_high": list(self.too_high),
            "skips_in_a_row": self.skips_in_a_row,
            "tolerated": self.tolerated,
            "rates": list(self.rates),
            "on_probation": self.on_probation,
        }

    @classmethod
    def from_dict(cls, state: object) -> "DivergenceDetector":
        saved = Fields(state, "recovery")
        return cls(
            norms={pair.count(0): pair.numbers(1) for pair in saved.sections("norms")},
            first_losses=saved.numbers("first_losses"),
            levels=[
                Level(
                    each.ticks("step"),
                    each.number("loss", -math.inf),
                    each.number("noise"),
                    each.count("high"),
                    each.numbers("rates"),
                )
                for each in saved.sections("levels")
            ],
            window=saved.numbers("window"),
            steps_in_window=saved.count("steps_in_window"),
            too_high=list(map(bool, saved.items("too_high"))),
            skips_in_a_row=saved.count("skips_in_a_row"),
            tolerated=saved.number("tolerated", -math.inf) if saved.is_set("tolerated") else None,
            rates=saved.numbers("rates"),
            on_probation=saved.of_type("on_probation", bool),
        )
