"""Tells an outlier from an ordinary gradient, and says when a rise of the loss is suspect. It sees only numbers."""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from lightning_lr.control.fields import Fields
from lightning_lr.upgrades import states

WINDOW = 8  # The level of the loss, and of the gradient's norm, is the median of so many steps.

_LEAP = 4  # Times the norms that are usual.
_OUTLIER = 25  # Healthy runs at a high rate, or with a new term in the loss, reach 20.
_NORMS_KEPT = 400
_RECURRING = 8  # So many high norms among those kept are a kind of data, and no longer outliers.
_LONGEST_GARBAGE = 100  # Steps. After that, even such data is taken for the new normal.
_FIRST_LOSSES = 3
_SAME_RATE = 1.25
_CLEARED_TO_ACCEPT = 3
_LONGEST_WAIT = 256  # Steps between two checks of a level that has been cleared before.
_ALIKE = 2  # The largest ratio between the losses of two rises that are alike.
_RISES_TO_GIVE_UP = 3  # A peak that is 8 times too high needs three halvings, and each may fail alike.


class Rise(NamedTuple):
    """A rise of the loss that led to a rewind."""

    step: float
    took: float  # The steps since the snapshot, or since the rewind before it.
    loss: float
    rate: float


@dataclass
class Norms:
    """Holds the gradient norms of one optimizer."""

    recent: list[float] = field(default_factory=list)
    applied: list[float] = field(default_factory=list)  # The latest that were no outliers.
    highest_level: float = 0.0

    def _is_above(self, times: float, norm: float) -> bool:
        recent = self.recent
        if len(recent) < WINDOW or norm <= _LEAP * self.highest_level:
            return False
        return norm > times * sorted(recent)[-min(_RECURRING, len(recent) // 2)]

    def is_a_leap(self, norm: float) -> bool:
        return self._is_above(_LEAP, norm)

    def is_outlier(self, norm: float, is_garbage: bool = False) -> bool:
        """Count a norm. Outliers are remembered too, so that a rise which lasts or keeps coming stops being one."""
        recent = self.recent
        found = self._is_above(_OUTLIER, norm)
        if found and is_garbage:
            return True
        recent.append(norm)
        del recent[:-_NORMS_KEPT]
        if not found:
            self.applied = [*self.applied[1 - WINDOW :], norm]
            if len(self.applied) == WINDOW:
                self.highest_level = max(self.highest_level, median(self.applied))
        return found


@dataclass
class DivergenceDetector:
    """Holds the recent gradient norms and losses of a run, and what has come of its suspicions."""

    norms: dict[int, Norms] = field(default_factory=dict)  # By the optimizer's index.
    first_losses: list[float] = field(default_factory=list)
    window: list[float] = field(default_factory=list)
    best: float | None = None  # The lowest level of the loss since the last one that was accepted.
    rates: list[float] = field(default_factory=list)  # One figure for each rule.
    skips_in_a_row: int = 0
    cleared: int = 0  # Suspicions that came to nothing.
    highest_cleared: float | None = None
    steps_since_check: int = 0
    rises: list[Rise] = field(default_factory=list)  # The latest, as long as they were alike.
    trusts_loss: bool = True
    meets_garbage: bool = False  # The last batch was skipped, and had ten times the loss of an untrained model.
    garbage_loss: float | None = None  # That batch's.
    very_first_loss: float | None = None  # It stays when a far higher level is accepted.

    def norms_of(self, optimizer: int) -> Norms:
        return self.norms.setdefault(optimizer, Norms())

    def note_skipped_loss(self, loss: float) -> None:
        first = self.first_loss
        is_absurd = first is not None and is_far_above(loss, max(first, self.level or first))
        self.meets_garbage = is_absurd and self.skips_in_a_row < _LONGEST_GARBAGE
        self.garbage_loss = loss if is_absurd and math.isfinite(loss) else None

    @property
    def final_level(self) -> float | None:
        """The level of the loss. After a long row of skips, that of the updates is out of date."""
        return self.garbage_loss if self.meets_garbage and self.skips_in_a_row >= WINDOW else self.level

    def set_rates(self, rates: list[float]) -> None:
        """Note the planned rates. A leap, as at a restart, explains higher gradients and losses."""
        if any(now > _SAME_RATE * then for now, then in zip(rates, self.rates, strict=False)):
            self.forget()
        self.rates = rates

    def forget(self) -> None:
        """Drop the recent past. The run has changed on purpose, so that is no guide."""
        self.norms = {number: Norms(highest_level=each.highest_level) for number, each in self.norms.items()}
        self.window = []
        self.best = None

    @property
    def first_loss(self) -> float | None:
        """The loss of the untrained model. At far too high a rate, only the very first has not blown up."""
        if not self.first_losses:
            return None
        usual = median(self.first_losses)
        return self.first_losses[0] if is_far_above(usual, self.first_losses[0]) else usual

    @property
    def level(self) -> float | None:
        return median(self.window) if len(self.window) == WINDOW else None

    def count_loss(self, loss: float) -> None:
        """Count the loss of a step whose update was applied."""
        self.steps_since_check += 1
        if math.isfinite(loss):
            self.first_losses = [*self.first_losses, loss][:_FIRST_LOSSES]
            self.very_first_loss = loss if self.very_first_loss is None else self.very_first_loss
            self.window = [*self.window[1 - WINDOW :], loss]
            if (level := self.level) is not None and (self.best is None or level < self.best):
                self.best = level

    def has_risen(self, share: float = 1.0) -> bool:
        """Say whether the loss stands above its best by that share of both a third of the progress so far and 10%."""
        return self.is_a_rise(self.level, self.best, share)

    def is_a_rise(self, level: float | None, best: float | None, share: float = 1.0) -> bool:
        first = self.first_loss
        if level is None or best is None or first is None:
            return False
        return level - best > share * max((first - best) / 3, 0.1 * abs(best)) or is_far_above(level, first)

    @property
    def suspects_loss(self) -> bool:
        """Say whether a rise is due for a check. A level that has been cleared before is checked ever less often."""
        if self.steps_since_check < WINDOW or (level := self.level) is None or not self.has_risen():
            return False
        if self.highest_cleared is None or level > self.highest_cleared + abs(self.highest_cleared) / 4:
            return True
        return bool(
            self.steps_since_check >= min(WINDOW * 2 ** min(self.cleared // _CLEARED_TO_ACCEPT, 10), _LONGEST_WAIT)
        )

    @property
    def has_calmed_down(self) -> bool:
        """Whether the loss has fallen far below a level that was cleared, as when a row of bad batches has ended."""
        level = self.level
        return level is not None and self.highest_cleared is not None and is_far_above(self.highest_cleared, level, 3)

    @property
    def suspects_skips(self) -> bool:
        """Say whether the skips in a row are due for a check, which is at 3, 6, 12 and so on."""
        thirds, rest = divmod(self.skips_in_a_row, 3)
        return not rest and thirds.bit_count() == 1

    def clear(self) -> None:
        """Note that the weights were not at fault for a rise. After a few such checks, its level is the new normal."""
        level = self.level or 0.0
        self.cleared = self.cleared + 1
        self.steps_since_check = 0
        self.highest_cleared = level if self.highest_cleared is None else max(level, self.highest_cleared)
        if self.cleared % _CLEARED_TO_ACCEPT == 0:
            self.best = level
            if self.first_loss is not None and is_far_above(level, self.first_loss):
                self.first_losses = [level] * _FIRST_LOSSES

    def comes_back_alike(self, rise: Rise) -> bool:
        """Note a confirmed rise. Say whether it keeps coming back soon and as high, at ever lower rates."""
        last = self.rises[-1] if self.rises else None
        is_alike = (
            last is not None
            and abs(rise.loss - last.loss) <= (_ALIKE - 1) * min(abs(rise.loss), abs(last.loss))
            and rise.step - last.step <= 4 * last.took + 8 * WINDOW
            and rise.rate * _SAME_RATE < last.rate
        )
        self.rises = [*self.rises, rise] if is_alike else [rise]
        return len(self.rises) > _RISES_TO_GIVE_UP

    def rewind(self, best: float | None, highest_norms: dict[int, float]) -> None:
        """Go back to the levels that the run had at a snapshot."""
        self.norms = {number: Norms(highest_level=level) for number, level in highest_norms.items()}
        self.window = []
        self.best = best
        self.skips_in_a_row = 0
        self.cleared = 0
        self.highest_cleared = None

    def to_dict(self) -> dict[str, Any]:
        norms = [[key, list(each.recent), list(each.applied), each.highest_level] for key, each in self.norms.items()]
        lists = {name: list(getattr(self, name)) for name in ("first_losses", "window", "rates")}
        return vars(self) | lists | {"norms": norms, "rises": [list(rise) for rise in self.rises]}

    @classmethod
    def from_dict(cls, state: object) -> "DivergenceDetector":
        saved = Fields(states.detector(state), "recovery")
        detector = cls(
            first_losses=saved.numbers("first_losses"),
            window=saved.numbers("window")[-WINDOW:],
            rates=saved.numbers("rates"),
            skips_in_a_row=saved.count("skips_in_a_row"),
        )
        for each in saved.sections("norms"):
            detector.norms[each.count(0)] = Norms(each.numbers(1), each.numbers(2), each.number(3))
        for name in ("best", "highest_cleared"):
            setattr(detector, name, saved.number(name, -math.inf) if saved.is_set(name) else None)
        very_first = saved.optional("very_first_loss", saved.number, -math.inf)
        detector.very_first_loss = detector.first_loss if very_first is None else very_first
        detector.meets_garbage = bool(saved.optional("meets_garbage", saved.of_type, bool))
        detector.garbage_loss = saved.optional("garbage_loss", saved.number, -math.inf)
        detector.cleared = saved.count("cleared")
        detector.steps_since_check = saved.count("steps_since_check")
        detector.rises = [Rise(*(each.number(i, -math.inf) for i in range(4))) for each in saved.sections("rises")]
        detector.trusts_loss = saved.of_type("trusts_loss", bool)
        return detector


def is_far_above(loss: float, usual: float, times: float = 10) -> bool:
    return loss > usual + (times - 1) * abs(usual)
