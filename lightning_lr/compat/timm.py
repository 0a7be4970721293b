"""timm's `CosineLRScheduler` of 2020, with restarts and noise."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lr.compat.base import DropIn, Translation
from lightning_lr.optim.binding import GroupSelection
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.curves import PEAK, Curve, Factor, Level, Scaled, Segments, WarmedUp, ramp
from lightning_lr.schedules.cycles import Cycles
from lightning_lr.schedules.periods import Period
from lightning_lr.schedules.span import Span

__all__ = ["CosineLRScheduler"]

_RENAMED_SINCE = {"cycle_mul": "t_mul", "cycle_decay": "decay_rate"}
_NARROWEST_NOISE = 1e-3  # In standard deviations: about a thousand draws for one that is kept.


class _TimmCosine(Schedule):
    def __init__(
        self,
        t_initial: float,
        t_mul: float = 1.0,
        lr_min: float = 0.0,
        decay_rate: float = 1.0,
        warmup_t: float = 0.0,
        warmup_lr_init: float = 0.0,
        warmup_prefix: bool = True,
        cycle_limit: int = 0,
        noise_range_t: float | Sequence[float] | None = None,
        noise_pct: float = 0.67,
        noise_std: float = 1.0,
        noise_seed: int = 42,
    ) -> None:
        self.t_initial = checks.number("t_initial", t_initial, above=0)
        self.t_mul = checks.number("t_mul", t_mul, above=0, at_most=1000)
        self.lr_min = checks.number("lr_min", lr_min)
        self.decay_rate = checks.number("decay_rate", decay_rate, at_most=1)
        self.warmup_t = checks.number("warmup_t", warmup_t)
        self.warmup_lr_init = checks.number("warmup_lr_init", warmup_lr_init)
        self.warmup_prefix = bool(warmup_prefix)
        self.cycle_limit = checks.whole_number("cycle_limit", cycle_limit)
        bounds = noise_range_t if isinstance(noise_range_t, Sequence) else [noise_range_t]
        self.noise_range_t = None if noise_range_t is None else [checks.number("noise_range_t", t) for t in bounds]
        self.noise_pct = checks.number("noise_pct", noise_pct, at_most=1)
        self.noise_std = checks.number("noise_std", noise_std)
        self.noise_seed = checks.whole_number("noise_seed", noise_seed)
        if self.noise_range_t is not None and len(self.noise_range_t) not in (1, 2):
            raise ValueError(f"noise_range_t={noise_range_t!r} is not valid: give a start, or [start, stop].")
        if self.noise_range_t and self.noise_pct <= _NARROWEST_NOISE * self.noise_std:
            raise ValueError(
                f"Noise of noise_std={noise_std} would never, or hardly ever, fall within noise_pct={noise_pct}. "
                "Raise noise_pct or lower noise_std."
            )

    def cycles(self, count: int | None) -> Cycles:
        return Cycles(self._cycle, Period(self.t_initial), self.t_mul, count)

    def _cycle(self, index: int, start: float, ticks: float) -> Curve:
        return Scaled(ramp(PEAK, Level(0.0, self.lr_min), ticks, "cosine"), [Factor(self.decay_rate**index)])

    def noiseless(self) -> Curve:
        curve: Curve = self.cycles(self.cycle_limit or None)
        if curve.length is not None:
            floor = Level(0.0, self.lr_min)
            curve = Segments([(0, curve), (curve.length, ramp(floor, floor, 0, "constant"))])
        if not self.warmup_t:
            return curve
        rise = ramp(Level(0.0, self.warmup_lr_init), PEAK, self.warmup_t, "linear")
        return WarmedUp(rise, curve, waits=self.warmup_prefix, to_peak=True)

    def _body(self, span: Span, warmup: float) -> Curve:
        span.findings.warmup_counts.add(self.warmup_t)
        span.warn_if_beyond_end(f"The end of the warmup (warmup_t={self.warmup_t:g})", self.warmup_t)
        if self.noise_range_t is None:
            return self.noiseless()
        start, stop = [*self.noise_range_t, math.inf][:2]
        noise = Factor(partial(self._noise, start, stop), None if stop == math.inf else stop)
        return Scaled(self.noiseless(), [noise])

    def _noise(self, start: float, stop: float, tick: float) -> float:
        if not start <= tick < stop:
            return 1.0
        generator = torch.Generator().manual_seed(self.noise_seed + int(tick))
        while True:
            z = float(torch.randn(1, generator=generator, dtype=torch.float32, device="cpu") * self.noise_std)
            if abs(z) < self.noise_pct:
                return 1 + z


class CosineLRScheduler(DropIn):
    """Cosine cycles with warmup and noise, moved by `step(epoch)` or by `step_update(num_updates)`.

    Args:
        optimizer: Each group's rate is its base rate.
        t_initial: The length of the first cycle.
        t_mul: Each cycle is this many times as long as the one before.
        lr_min: The rate at the end of the first cycle.
        decay_rate: Each cycle's rates are this share of those before.
        warmup_t: The length of the warmup.
        warmup_lr_init: The rate at which the warmup starts.
        warmup_prefix: Whether the first cycle starts after the warmup.
        cycle_limit: The number of cycles. 0 is no limit.
        t_in_epochs: Whether `step` moves it, rather than `step_update`.
        noise_range_t: Where noise starts, or a list of its start and stop.
        noise_pct: The bound on the noise, as a share of the rate.
        noise_std: The standard deviation of the noise before it is bounded.
        noise_seed: The seed of the noise.
        initialize: If False, every group must have an `initial_lr` already.
        scheduler_groups: The groups to schedule, by name or index. By default all.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat.timm import CosineLRScheduler
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = CosineLRScheduler(optimizer, t_initial=10, warmup_t=4)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.25]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        t_initial: float,
        t_mul: float = 1.0,
        lr_min: float = 0.0,
        decay_rate: float = 1.0,
        warmup_t: float = 0,
        warmup_lr_init: float = 0,
        warmup_prefix: bool = True,
        cycle_limit: int = 0,
        t_in_epochs: bool = True,
        noise_range_t: float | list[float] | None = None,
        noise_pct: float = 0.67,
        noise_std: float = 1.0,
        noise_seed: int = 42,
        initialize: bool = True,
        scheduler_groups: GroupSelection = None,
    ) -> None:
        if not initialize and any("initial_lr" not in group for group in optimizer.param_groups):
            raise KeyError("initialize=False needs an initial_lr in every group: load the optimizer's state first.")
        cycles = {
            "t_initial": t_initial,
            "t_mul": t_mul,
            "lr_min": lr_min,
            "decay_rate": decay_rate,
            "cycle_limit": cycle_limit,
        }
        warmup = {"warmup_t": warmup_t, "warmup_lr_init": warmup_lr_init, "warmup_prefix": warmup_prefix}
        noise = {
            "noise_range_t": noise_range_t,
            "noise_pct": noise_pct,
            "noise_std": noise_std,
            "noise_seed": noise_seed,
        }
        others = {"t_in_epochs": t_in_epochs, "initialize": initialize, "scheduler_groups": scheduler_groups}
        super().__init__(optimizer, {**cycles, **warmup, **noise, **others})

    def _translate(
        self, t_in_epochs: bool, initialize: bool, scheduler_groups: GroupSelection, **curve: Any
    ) -> Translation:
        return Translation(_TimmCosine(**curve), groups=scheduler_groups, interval="epoch" if t_in_epochs else "step")

    @property
    def base_values(self) -> list[float]:
        """timm's name for `base_lrs`."""
        return self.base_lrs

    @base_values.setter
    def base_values(self, values: list[float]) -> None:
        self.base_lrs = values

    def _is_original(self, state: dict[str, Any]) -> bool:
        return "base_values" in state

    def _load_original(self, state: dict[str, Any]) -> None:
        """timm saves no position, so the rates stay as the optimizer has them until the next step."""
        renamed = {ours: state[theirs] for theirs, ours in _RENAMED_SINCE.items() if theirs in state}
        if state.get("k_decay", 1) != 1:
            raise ValueError(
                "This state has a k_decay, which this class lacks: give timm's own class to ScheduleCallback."
            )
        self._take_settings(renamed | state)
        self._take_base_rates(state["base_values"])

    def _get_lr(self, t: int) -> list[float]:
        return self._cosine.noiseless().values(t, self.base_lrs)

    def update_groups(self, values: float | list[float]) -> None:
        """Write those rates, which stand until the next step.

        Args:
            values: One for each scheduled group, or one for all.
        """
        binding = self._engine.binding
        rates = values if isinstance(values, list | tuple) else [values] * len(binding.slots)
        binding.write([checks.number("values", rate) for rate, _ in zip(rates, binding.slots, strict=True)])

    @property
    def _cosine(self) -> _TimmCosine:
        schedule = self._engine.controller.plan.schedule
        assert isinstance(schedule, _TimmCosine)
        return schedule

    def step(self, epoch: int | None = None, metric: float | None = None) -> None:
        """Move to an epoch, if `t_in_epochs` is set.

        Args:
            epoch: By default the next.
            metric: Not used.
        """
        if self.t_in_epochs:
            super().step(epoch)

    def step_update(self, num_updates: int, metric: float | None = None) -> None:
        """Move to an update, unless `t_in_epochs` is set.

        Args:
            num_updates: The number of updates so far.
            metric: Not used.
        """
        if not self.t_in_epochs:
            super().step(num_updates)

    def get_epoch_values(self, epoch: int) -> list[float] | None:
        """Look an epoch up, without noise.

        Args:
            epoch: Its number.

        Returns:
            The rates, or None unless `t_in_epochs` is set.
        """
        return self._get_lr(epoch) if self.t_in_epochs else None

    def get_update_values(self, num_updates: int) -> list[float] | None:
        """Look an update up, without noise.

        Args:
            num_updates: Its number.

        Returns:
            The rates, or None if `t_in_epochs` is set.
        """
        return None if self.t_in_epochs else self._get_lr(num_updates)

    def get_cycle_length(self, cycles: int = 0) -> int:
        """Add up the lengths of cycles.

        Args:
            cycles: How many. By default `cycle_limit`, and at least one.

        Returns:
            Their length, without the warmup.
        """
        return math.floor(self._cosine.cycles(None).start_of(max(cycles or self._cosine.cycle_limit, 1)))
