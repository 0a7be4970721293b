"""The values that a plan gives its groups, before any adjustment."""

import functools
import math
from dataclasses import replace
from itertools import takewhile

from lightning_lr.control import tops
from lightning_lr.control.plan import Group, Plan
from lightning_lr.control.progress import Progress
from lightning_lr.schedules.base import resolve, resolve_as_rate
from lightning_lr.schedules.bounds import Delayed
from lightning_lr.schedules.curves import Curve
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.span import GroupSettings, Span
from lightning_lr.schedules.stretch import Stretched


class Baseline:
    """Gives the values of a plan for these groups. All its lengths are converted to ticks."""

    def __init__(
        self, plan: Plan, groups: list[Group], kept_warmup: float | None, origin: Progress, *, is_rate: bool
    ) -> None:
        self.plan = plan
        self.interval = plan.run.interval
        self.places = [group.place for group in groups]
        self.peaks = [group.peak for group in groups]
        self.has_floor = plan.plateau is not None and plan.plateau._has_floor
        self.keeps_below_peaks = is_rate and not plan.is_foreign
        self._groups = groups
        self._warms_by_step = self.keeps_below_peaks and self.interval == "epoch" and bool(plan.run.epoch_sizes)
        self._latest_rise: tuple[int, float] = (-1, 0)  # An epoch, and the end of the warmup that rises within it.
        self.span = self._span(plan.run, groups, origin.tick(self.interval), kept_warmup)
        self._unscaled = self._laid_out(self.span)
        self._factors = self._factors_of_absolute_rates()
        curve = self._unscaled if self._factors is None else tops.Rescaled(self._unscaled, self._factors)
        if self.span.step_warmups and kept_warmup is None:
            self.interval = "step"  # Until the warmup has ended. Only then is its share of the budget known.
        self.origin = origin.tick(self.interval)
        self.own_warmup = curve.warmup
        self.curve: Curve = Delayed(curve, self.origin) if self.origin else curve

    def _span(self, run: Run, groups: list[Group], start: float, kept_warmup: float | None) -> Span:
        span = Span.of(run, groups[0].peak if groups else 1.0, kept_warmup)
        if start:
            left = span.after(start).available
            span = replace(span, start=start, percent_base=left, available=left)
        settings = tuple(GroupSettings(group.place[0], group.peak, group.settings) for group in groups)
        return replace(span, groups=settings, warms_by_step=self._warms_by_step)

    def _laid_out(self, span: Span) -> Curve:
        step_map = span.run.step_map
        if step_map is None:
            return self._resolved(span)
        start = step_map.tick_at(span.start)
        warmup = None if span.warmup is None else step_map.tick_at(span.start + span.warmup) - start
        planned = self._span(span.run.planned, self._groups, start, warmup)
        curve = self._resolved(replace(planned, findings=span.findings, step_map=step_map))
        return Stretched(curve, step_map, span.start)

    def _resolved(self, span: Span) -> Curve:
        if self.keeps_below_peaks:
            return resolve_as_rate(self.plan.schedule, span, self.peaks)
        return resolve(self.plan.schedule, span)

    @functools.cached_property
    def _absolute_tops(self) -> list[float] | None:
        """Each group's highest rate, if the groups' peaks have no effect on that."""
        if not self._groups:
            return None
        doubled = [replace(group, peak=2 * group.peak) for group in self._groups]
        span = self._span(self.plan.run, doubled, self.span.start, self.span.warmup)
        return tops.absolute_tops(self._unscaled, self.peaks, resolve(self.plan.schedule, span))

    def _factors_of_absolute_rates(self) -> list[float] | None:
        """Return what makes `peak=` the highest rate, and the rate of a late group its own highest."""
        plan = self.plan
        late = [group.is_late and plan.schedule._is_replayed for group in self._groups]
        if (plan.peak is None and not any(late)) or not self._may_be_absolute or self._absolute_tops is None:
            return None
        launched = [top for top, group in zip(self._absolute_tops, self._groups, strict=True) if not group.is_late]
        shared = plan.peak / max(launched) if plan.peak is not None and any(launched) else 1.0
        columns = zip(self.peaks, self._absolute_tops, late, strict=True)
        return [peak / top if is_late and top else shared for peak, top, is_late in columns]

    @property
    def _may_be_absolute(self) -> bool:
        return type(self.plan.schedule).__module__.startswith("lightning_lr.compat")

    @property
    def real_peaks(self) -> list[float]:
        """The peaks, or the rates that a scheduler with absolute rates has in their place."""
        if not self.plan.schedule._is_replayed or self._absolute_tops is None:
            return self.peaks
        factors = self._factors or [1.0] * len(self.peaks)
        return [top * factor for top, factor in zip(self._absolute_tops, factors, strict=True)]

    def at(self, tick: float) -> list[float]:
        return self.curve.values(tick, self.peaks)

    def values(self, progress: Progress, factor: float) -> list[float]:
        tick = progress.tick(self.interval)
        if self._warms_by_step and (end := self._end_of_rise(progress.epoch)) > tick:
            tick = min(self.exact_tick(progress), end)
        return self.curve.values(tick, self.peaks, factor)

    def exact_tick(self, progress: Progress) -> float:
        """Return the tick, with the share of the epoch that has passed if the ticks are epochs."""
        run = self.plan.run
        if self.interval != "epoch" or not run.epoch_sizes:
            return progress.tick(self.interval)
        size = int(run.step_at(progress.epoch + 1) - run.step_at(progress.epoch)) or 1
        return progress.epoch + min(progress.step - progress.epoch_start, size - 1) / size

    def _end_of_rise(self, epoch: int) -> float:
        """Return the end of the warmup from 0 that this epoch lies in, or 0. Such a warmup rises step by step."""
        if self._latest_rise[0] != epoch:
            self._latest_rise = epoch, self._find_end_of_rise(epoch)
        return self._latest_rise[1]

    def _find_end_of_rise(self, epoch: int) -> float:
        start = self.origin
        end = self.curve.warmup
        if epoch >= end:  # Later parts and cycles have warmups of their own.
            begun = list(takewhile(lambda phase: phase.start <= epoch, self.curve.phases()))
            if not begun or "warmup" not in begun[-1].name:
                return 0
            start = begun[-1].start
            end = next((phase.start for phase in self.curve.phases(epoch) if phase.start > epoch), math.inf)
        return 0 if any(self.at(start)) else end
