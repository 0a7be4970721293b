"""`DivergenceRecovery` while training runs. Every decision rests on sums over the ranks, so all decide alike."""

import math
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.divergence import WINDOW, DivergenceDetector
from lightning_lr.control.history import sentence
from lightning_lr.optim import snapshot
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.messages import announce, say
from lightning_lr.trainer.recovery import health

_SKIPS_TOLD = 5  # After those, the 10th, the 100th and so on.
_EARLY_SNAPSHOTS = 10  # For so long the first weights are kept too.
_EXPLAIN_A_RISE = ("group_joined", "plan_change", "peak_found", "best_restored", "swa")


class RecoveryOptions(NamedTuple):
    factor: float
    max_rewinds: int
    skip_outliers: bool
    snapshot_every: int | None


class SavedStep(NamedTuple):
    step: float
    snapshot: snapshot.Snapshot


class RecoveryRunner:
    """Build it before the first batch. It keeps two snapshots: a healthy one, and a newer that is yet to prove so."""

    def __init__(self, trainer: Trainer, fit: Fit, options: RecoveryOptions, watch: DivergenceDetector) -> None:
        self._trainer, self.fit, self._options, self._watch = trainer, fit, options, watch
        self._rules: list[ActiveRule] = [rule for rule in fit.rules if rule.rule.sets_rate]
        self._controller = self._rules[0].controller
        for rule in self._rules:
            rule.controller.count_skip(self._counts.skipped)
        self._healthy: SavedStep = self._moment()
        self._unproven: SavedStep | None = None
        # Towards too high a peak, early weights are often past saving before the loss shows it.
        self._first: SavedStep | None = None if trainer.global_step else self._healthy
        self._rewound_to: float | None = None
        self._weights, self._buffers = (
            health.Weights(trainer.lightning_module),
            health.Buffers(trainer.lightning_module),
        )
        if ranks.sums(trainer, [self._weights.began_with_nan])[0]:
            raise ValueError("The weights hold NaN before the first step, so there is nothing to recover: load others.")
        self._events_seen = self._count_events()
        if any(rule.engine.change_of_plan for rule in self._rules):
            watch.forget()
        # Of the update under way.
        self._first_step: int | None = None
        self._losses: list[float] = []
        self._skipped_since: str | None = None
        self._scaler_may_probe = False

    @property
    def _step(self) -> float:
        return self._controller.progress.step

    @property
    def _counts(self) -> Recovery:
        return self._controller.adjustment(Recovery) or Recovery()

    def _moment(self) -> SavedStep:
        return SavedStep(self._step, snapshot.take(self._trainer.lightning_module, self._trainer.optimizers))

    def _count_events(self) -> list[int]:
        return [rule.controller.event_count for rule in self._rules]

    def before_batch(self) -> None:
        if self._first_step is None:
            self._first_step = self._trainer.global_step
            self._buffers.keep()

    def _follow_the_plan(self) -> None:
        """Tell the watch of whatever would explain a higher loss or gradient."""
        counts = self._count_events()
        for rule, now, seen in zip(self._rules, counts, self._events_seen, strict=True):
            if now > seen and any(event["kind"] in _EXPLAIN_A_RISE for event in rule.controller.events[seen - now :]):
                self._watch.forget()
        self._events_seen = counts
        # Too high a peak shows during the warmup, so the warmup explains nothing.
        self._watch.set_rates(
            [sum(rule.controller.baseline.peaks if _warms_up(rule) else rule.last_used) for rule in self._rules]
        )

    def allows(self, optimizer: Optimizer) -> bool:
        """Call with the gradients complete, and not yet clipped. It is a collective call."""
        if self._first_step is None:  # A finder is running, with other callbacks.
            return True
        self._follow_the_plan()
        trainer, parameters = self._trainer, snapshot.parameters_of(optimizer)
        gradients = [each.grad for each in parameters if each.grad is not None]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        still_scaled = scaler is not None and internals.unscales_by_itself(optimizer)
        own = health.norm(gradients) / (scaler.get_scale() or math.nan if scaler is not None and still_scaled else 1)
        norm = math.sqrt(ranks.sums(trainer, [own * own])[0] / trainer.world_size)
        number = next((index for index, each in enumerate(trainer.optimizers) if each is optimizer), -1) + 1
        if not math.isfinite(norm):
            self._skipped_since = "its gradient was not finite"
            self._scaler_may_probe = scaler is not None and scaler.get_scale() > 1
        elif norm and self._watch.is_outlier(number, norm) and self._options.skip_outliers:
            self._skipped_since = f"its gradient's norm of {norm:.3g} was far above the recent ones"
        else:
            return True
        if still_scaled and gradients:  # The scaler insists on gradients, and skips when it finds this.
            gradients[0].fill_(math.inf)
        else:
            for parameter in parameters:
                parameter.grad = None
        return False

    def after_batch(self, outputs: Any) -> None:
        """After an update, it is a collective call."""
        trainer = self._trainer
        if (own := health.training_loss(trainer, outputs)) is not None:
            self._losses.append(own)
        self.mend_buffers()
        if self._first_step in (None, trainer.global_step):
            return
        spoiled = not self._weights.are_finite(trainer.optimizers)
        total, count, spoiled_ranks = ranks.sums(trainer, [sum(self._losses), len(self._losses), spoiled])
        loss, skipped_since = total / count if count else None, self._skipped_since
        if self._scaler_may_probe and (loss is None or math.isfinite(loss)):
            skipped_since = None  # It finds its scale by overflowing now and then.
        self._first_step, self._losses, self._skipped_since, self._scaler_may_probe = None, [], None, False
        self.fit.after_batch()  # Our hook comes first, and what follows is about the next step.
        if skipped_since:
            self._note_skip(skipped_since)
        self._judge(loss, skipped_since, spoiled_ranks > 0)

    def mend_buffers(self) -> None:
        if self._skipped_since or not self._buffers.are_finite():
            self._buffers.put_back()

    def _note_skip(self, reason: str) -> None:
        count = self._counts.skipped + 1
        told = count <= _SKIPS_TOLD or math.log10(count).is_integer()
        for rule in self._rules:
            rule.controller.count_skip(count)
        if told:  # Other skips are only counted, so that they cannot crowd the other events out.
            announce([rule.controller.record("skip", count=count, reason=reason) for rule in self._rules][-1])
        self.fit.log.refresh()

    def _judge(self, loss: float | None, skipped_since: str | None, spoiled: bool) -> None:
        watch = self._watch
        trouble = watch.count(loss, skipped_since is not None)
        if reason := "the weights were no longer finite" if spoiled else trouble:
            if self._first and self._rewound_to == self._healthy.step and not watch.only_skips:
                self._healthy = self._first
            self._rewind(reason)
        elif watch.steps_in_window >= WINDOW:
            healthy = watch.close_window(self._step)
            self._healthy, self._unproven = (healthy and self._unproven) or self._healthy, None
            if self._step > _EARLY_SNAPSHOTS * self._snapshot_every:
                self._first = None
            if healthy and self._step - self._healthy.step >= self._snapshot_every:
                self._unproven = self._moment()

    @property
    def _snapshot_every(self) -> int:
        total = self._rules[0].engine.controller.plan.run.total_steps
        return max(self._options.snapshot_every or (200 if total is None else min(total // 100, 1000)), WINDOW)

    def _rewind(self, reason: str) -> None:
        trainer, step, options = self._trainer, self._healthy.step, self._options
        snapshot.restore(self._healthy.snapshot, trainer.lightning_module, trainer.optimizers)
        trainer.lightning_module.zero_grad()
        self._unproven, self._rewound_to = None, step
        self._watch.rewind_to(step)
        if self._counts.rewinds >= options.max_rewinds:
            story = [sentence(event) for event in self._controller.events if event["kind"] == "rewind"]
            story.append(f"At step {self._step:.0f}, {reason}.")
            raise RuntimeError(
                f"The run has diverged, and max_rewinds={options.max_rewinds} is used up. {' '.join(story)} In all, "
                f"{self._counts.skipped} updates were skipped. The model now holds the last healthy weights, of step "
                f"{step:.0f}. Check the data and the loss, or lower the peak."
            )
        events = [rule.rewind(options.factor, to_step=step, reason=reason) for rule in self._rules]
        announce(events[0])
        self.fit.log.refresh()

    def summarize(self) -> None:
        counts = self._counts
        if counts.skipped or counts.rewinds:
            say(counts.summary())


def _warms_up(rule: ActiveRule) -> bool:
    controller = rule.controller
    return not controller.baseline.origin and controller.tick < controller.baseline.curve.warmup
