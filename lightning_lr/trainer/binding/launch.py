"""The optimizers as the launched code made them, before a checkpoint or a rule has changed them."""

import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch.optim import Optimizer

from lightning_lr.control.plan import Place
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.binding import claims
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.reporter import say, warn


class Launch:
    """Holds the optimizers, and each rule's claim on them. Create it in `on_fit_start`.

    It reads the peaks again at the last moment, since later hooks may change them.
    """

    def __init__(self, trainer: Trainer, before_load: Callable[[Optimizer], None]) -> None:
        self._trainer = trainer
        self._before_load = before_load
        self._callbacks = [callback for callback, _ in specs_in(trainer)]
        self.optimizers = list(trainer.optimizers)
        self.claims = claims.grant(trainer)
        self.groups = self._copy_groups()
        self.counts = [len(each.param_groups) for each in self.optimizers]
        self.resumed = self.optimizers_loaded = False
        hooked = [optimizer for optimizer in self.optimizers if internals.takes_load_hooks(optimizer)]
        self._hooks = [optimizer.register_load_state_dict_pre_hook(self._on_load) for optimizer in hooked]

    def covers(self, callback: Callback) -> bool:
        return callback in self._callbacks and self._trainer.strategy.optimizers == self.optimizers

    def _copy_groups(self) -> dict[Place, dict[str, Any]]:
        numbered = enumerate(optimizer.param_groups for optimizer in self.optimizers)
        return {(number, index): dict(group) for number, groups in numbered for index, group in enumerate(groups)}

    def _read_again(self) -> None:
        self.groups = self._copy_groups()
        self.counts = [len(each.param_groups) for each in self.optimizers]
        for claim in self.claims:
            claim.binding.read_again()

    def _on_load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if self._trainer.ckpt_path is None:  # The user's own call.
            return
        if not self.optimizers_loaded:
            self._undo_restored_groups()
            self._read_again()
        self.optimizers_loaded = True
        self._before_load(optimizer)

    def _undo_restored_groups(self) -> None:
        """Give the groups their launched values back. At a resume, `BaseFinetuning` has put scheduled ones there."""
        if other_callbacks.find(self._trainer, BaseFinetuning) is None:
            return
        for (number, index), launched in self.groups.items():
            groups = self.optimizers[number].param_groups
            if index < len(groups) and groups[index]["params"] is not launched["params"]:
                groups[index] = launched | {"params": groups[index]["params"]}

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def settle_peaks(self, *, has_states: bool) -> None:
        """Read the peaks for the last time, and agree on them. This is a collective call, for the start of training."""
        trainer = self._trainer
        self.resumed = trainer.ckpt_path is not None and (trainer.global_step > 0 or has_states)
        may_have_loaded = self.optimizers_loaded or len(self._hooks) < len(self.optimizers)
        self.remove_hooks()
        if not (self.resumed and may_have_loaded):
            self._read_again()
        if slot := next((s for claim in self.claims for s in claim.binding.slots if s.peak_was_recovered), None):
            left = slot.first_sighting[0]
            say(f"A scheduler has left the rate at {left:.4g}. The peak is that scheduler's own, {slot.peak:.4g}.")
        self._agree_on_peaks()

    def _agree_on_peaks(self) -> None:
        strategy = self._trainer.strategy
        slots = [slot for claim in self.claims for slot in claim.binding.slots]
        agreed = strategy.broadcast([[slot.launched, slot.peak, slot.scale] for slot in slots])
        differs = False
        if len(agreed) == len(slots):  # The stages of a pipeline have groups of their own.
            for slot, (launched, peak, scale) in zip(slots, agreed, strict=True):
                differs |= not math.isclose(slot.peak * slot.scale, peak * scale, rel_tol=1e-7)
                slot.launched = launched
                slot.peak = peak
                slot.scale = scale
        if strategy.reduce_boolean_decision(differs, all=False):
            peaks = ", ".join(f"{peak * scale:.4g}" for _, peak, scale in agreed[:4])
            warn(self._trainer, f"The ranks were launched with different peaks. All use those of rank zero ({peaks}).")

    def take_over_from(self, old: "Launch", last_used: Callable[[claims.Claim], list[float]]) -> None:
        """Take the peaks from an earlier launch of this fit. Call it in place of `settle_peaks`."""
        self.remove_hooks()
        if len(old.counts) == len(self.counts):
            self.counts = old.counts
        for claim in self.claims:
            for earlier in old.claims:
                if earlier.key == claim.key:
                    claim.binding.continue_from(earlier.binding, last_used(earlier))

    def late_places(self) -> set[Place]:
        """Return the groups that were added to the optimizers after the launch."""
        pairs = enumerate(zip(self.optimizers, self.counts, strict=True))
        return {(number, index) for number, (each, count) in pairs for index in range(count, len(each.param_groups))}
