"""fairseq's `reduce_lr_on_plateau`, on a torch optimizer."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch.optim import Optimizer

from lightning_lr.compat.base import DropIn, Translation, per_unit_of_first_peak
from lightning_lr.compat.factories import _TorchPlateau
from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.curves import Curve, Factor, Scaled
from lightning_lr.schedules.decays import Constant
from lightning_lr.schedules.span import Span
from lightning_lr.schedules.value import plain

__all__ = ["ReduceLROnPlateauLRSchedule", "ReduceLROnPlateauLRScheduleConfig"]


@dataclass
class ReduceLROnPlateauLRScheduleConfig:
    """The settings of `ReduceLROnPlateauLRSchedule`.

    Args:
        lr: A list with one rate: the peak.
        lr_shrink: What each cut multiplies the rate by.
        lr_threshold: How much better the metric must be to count, as a share of the best.
        lr_patience: Number of validations with no improvement to allow before the rate is reduced.
        warmup_updates: The length of the warmup.
        warmup_init_lr: The rate at which the warmup starts. Below 0, it starts from 0.
        maximize_best_checkpoint_metric: Whether a higher metric is better.

    Example:
        >>> from lightning_lr.compat.fairseq import ReduceLROnPlateauLRScheduleConfig
        >>> cfg = ReduceLROnPlateauLRScheduleConfig(lr=[1e-3], lr_patience=2)
    """

    lr: list[float]
    lr_shrink: float = 0.1
    lr_threshold: float = 1e-4
    lr_patience: int = 0
    warmup_updates: int = 0
    warmup_init_lr: float = -1
    maximize_best_checkpoint_metric: bool = False


class _FairseqWarmup(Schedule):
    def __init__(self, lr: float, warmup_updates: int = 0, warmup_init_lr: float = 0.0) -> None:
        self.lr = checks.number("lr", lr, above=0)
        self.warmup_updates = checks.whole_number("warmup_updates", warmup_updates)
        self.warmup_init_lr = checks.number("warmup_init_lr", warmup_init_lr)

    def _body(self, span: Span, warmup: float) -> Curve:
        start = self.warmup_init_lr / self.lr if self.warmup_updates else 0.0
        curve = Constant(warmup=self.warmup_updates, start_factor=start)._curve(span)
        return Scaled(curve, [Factor(self.lr * per_unit_of_first_peak(span))])


class _FairseqPlateau(_TorchPlateau):
    """Checkpoints name it."""


class ReduceLROnPlateauLRSchedule(DropIn):
    """A linear warmup by `step_update`, then cuts by the metric given to `step`.

    Args:
        cfg: The settings.
        optimizer: Each group's rate is its base rate.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat import fairseq
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> cfg = fairseq.ReduceLROnPlateauLRScheduleConfig(lr=[1.0], lr_shrink=0.5)
        >>> scheduler = fairseq.ReduceLROnPlateauLRSchedule(cfg, optimizer)
        >>> [scheduler.step(epoch, val_loss=2.0) for epoch in (1, 2)]
        [1.0, 0.5]
    """

    def __init__(self, cfg: ReduceLROnPlateauLRScheduleConfig, optimizer: Optimizer) -> None:
        cfg = ReduceLROnPlateauLRScheduleConfig(**cfg) if isinstance(cfg, dict) else cfg
        self._epoch = 0
        super().__init__(optimizer, {"cfg": cfg})

    def _translate(self, cfg: ReduceLROnPlateauLRScheduleConfig) -> Translation:
        rates = checks.items("lr", cfg.lr, "[0.001]")
        if len(rates) > 1:
            raise ValueError(f"lr={rates!r} is a fixed schedule, which a plateau rule cannot follow: give one rate.")
        plateau = _FairseqPlateau(
            mode="max" if cfg.maximize_best_checkpoint_metric else None,
            factor=cfg.lr_shrink,
            patience=cfg.lr_patience,
            threshold=cfg.lr_threshold,
        )
        schedule = _FairseqWarmup(rates[0], cfg.warmup_updates, max(cfg.warmup_init_lr, 0))
        return Translation(schedule, plateau, interval="step")

    @property
    def lr(self) -> float:
        """The first group's rate."""
        return self.get_lr()[0]

    @property
    def warmup_end(self) -> bool:
        """Whether an update past the warmup was seen, so that readings count."""
        return not self._caught_up().controller.ignores_readings()

    def step_update(self, num_updates: int) -> float:
        """Move to an update.

        Args:
            num_updates: The number of updates so far.

        Returns:
            The first group's rate.
        """
        super().step(num_updates)
        return self.get_lr()[0]

    def step(self, epoch: int, val_loss: float | None = None) -> float:  # type: ignore[override]
        """End an epoch.

        Args:
            epoch: Its number.
            val_loss: The metric, if there was a validation.

        Returns:
            The first group's rate.
        """
        self._epoch = epoch
        if val_loss is not None:
            self.observe(val_loss)
        return self.get_lr()[0]

    def state_dict(self) -> dict[str, Any]:
        best = self._engine.controller.readings.best
        worst = -math.inf if self.cfg.maximize_best_checkpoint_metric else math.inf
        state = super().state_dict() | {"arguments": {"cfg": plain(vars(self.cfg))}}
        return {**state, "best": worst if best is None else best, "last_epoch": self._epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._epoch = state_dict.get("last_epoch", self._epoch)

    def _take_settings(self, saved: dict[str, Any]) -> None:
        if isinstance(saved.get("cfg"), dict) and saved["cfg"] != plain(vars(self.cfg)):
            self._change({"cfg": ReduceLROnPlateauLRScheduleConfig(**saved["cfg"])})

    def _is_original(self, state: dict[str, Any]) -> bool:
        return "best" in state

    def _load_original(self, state_dict: dict[str, Any]) -> None:
        """fairseq's own state has no record of cuts: they are in the rate that the optimizer has loaded."""
        best = float(state_dict["best"])
        engine = self._caught_up()
        controller = engine.controller
        baseline = engine.controller.baseline
        mode = "max" if self.cfg.maximize_best_checkpoint_metric else "min"
        controller.set_readings(replace(controller.readings, best=best if math.isfinite(best) else None, mode=mode))
        loaded = engine.binding.read()[0]
        written = self.get_lr()[0]
        full = baseline.at(baseline.curve.warmup)[0]
        if math.isfinite(best) and loaded != written and 0 < loaded < full:
            controller.adjust(PlateauCuts(loaded / full))
            self.last_epoch = max(self.last_epoch, int(baseline.curve.warmup))
        self._caught_up().write()
