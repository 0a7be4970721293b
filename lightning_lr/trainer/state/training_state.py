"""`TrainingState`: everything that training changes, except the clock, the rate and the position in the data."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_lr.optim import snapshot
from lightning_lr.optim.tensors import on_host
from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.state import averages, frozen, layout, optimizers
from lightning_lr.trainer.state.frozen import FrozenWeights
from lightning_lr.trainer.state.trials import in_trial

SavedState = dict[str, Any]
"""The training state of one moment, on the host, as plain values that a checkpoint can hold."""

MODEL = "model"  # Its key among the modules, beside those of the weight averages.
_LARGE_BUFFER = 2**20  # Elements. A larger buffer is often a frozen weight, and is treated as one.


class TrainingState:
    """Takes and restores the training state of one fit. Rewinds, `restore_best`, replays and trials all use it."""

    def __init__(self, trainer: Trainer, warn: Warner) -> None:
        self._trainer, self._warn = trainer, warn
        self._frozen: dict[str, FrozenWeights] = defaultdict(FrozenWeights)
        self._readiness: object = None
        self._first_step: int | None = None

    def start(self) -> None:
        """Refuse or name what cannot be held, and note the frozen weights. Call it before the first update."""
        if self._first_step is not None:
            return
        self._first_step = self._trainer.global_step
        averages.check(self._trainer, self._warn)
        for name, module in self._trainer.lightning_module.named_modules():
            if layout.has_extra_state(module):
                _check_extra_state(name, module)
        self._look_at_frozen_weights()

    def before_update(self) -> None:
        """Copy the weights that have just been unfrozen or made, since the coming update changes them."""
        if self._first_step is None:
            return
        if self._trainer.global_step - self._first_step in (1, 2):  # A teacher that follows its student has moved.
            self._look_at_frozen_weights()
        if self._readiness != self._flags():
            trained = _trained(self._trainer.optimizers)
            tensors = snapshot.named_tensors(self._trainer.lightning_module, self._trainer.optimizers)
            names = {name for name, tensor in tensors.items() if tensor in trained}
            for key, weights in self._frozen.items():
                weights.copy_before_training(names if key == MODEL else {*names, *(f"module.{n}" for n in names)})
            self._readiness = self._flags()

    def _flags(self) -> object:
        return self._frozen[MODEL].readiness(), [len(each.param_groups) for each in self._trainer.optimizers]

    def _look_at_frozen_weights(self) -> dict[str, dict[str, frozen.Entry]]:
        trained = _trained(self._trainer.optimizers)
        tensors = {key: snapshot.named_tensors(*parts) for key, parts in _modules(self._trainer).items()}
        names = {name for name, tensor in tensors[MODEL].items() if tensor not in trained and _may_be_frozen(tensor)}
        entries = {}
        for key, own in tensors.items():  # The average of a frozen weight is frozen too.
            still = {n: t for n, t in own.items() if (n if key == MODEL else n.removeprefix("module.")) in names}
            entries[key] = self._frozen[key].entries(still, trained)
        return entries

    def take(self) -> SavedState:
        trainer, entries, modules = self._trainer, self._look_at_frozen_weights(), {}
        for key, (module, held) in _modules(trainer).items():
            tensors = snapshot.take(module, held, leave_out=entries[key])
            modules[key] = {"tensors": tensors, "frozen": entries[key], "layout": layout.take(module)}
        scaler, scheduled = internals.gradient_scaler(trainer), self._scheduled_keys()
        return {
            "modules": modules,
            "optimizers": [optimizers.take(each, scheduled) for each in snapshot.with_inner(trainer.optimizers)],
            "callbacks": averages.take(trainer),
            "scaler": None if scaler is None else scaler.state_dict(),
        }

    def restore(self, saved: SavedState) -> None:
        """Put a saved state back. The gradients are dropped, since they belong to the abandoned weights."""
        trainer, scheduled = self._trainer, self._scheduled_keys()
        internals.free_gathered_weights(trainer)
        started = averages.started(trainer)
        for key, (module, held) in _modules(trainer).items():
            if key in saved["modules"]:
                self._restore_module(key, saved["modules"][key], module, held)
        for optimizer, own in zip(snapshot.with_inner(trainer.optimizers), saved["optimizers"], strict=False):
            optimizers.restore(own, optimizer, scheduled)
        averages.restore(saved["callbacks"], trainer, started)
        if saved["scaler"] and (scaler := internals.gradient_scaler(trainer)) is not None:
            scaler.load_state_dict(saved["scaler"])
        for parameter in (*trainer.lightning_module.parameters(), *snapshot.parameters_of(*trainer.optimizers)):
            parameter.grad = None

    def _restore_module(self, key: str, saved: dict[str, Any], module: nn.Module, held: Sequence[Optimizer]) -> None:
        layout.restore_buffers(saved["layout"], module, saved["tensors"])
        snapshot.restore(saved["tensors"], module, held)
        tensors, inexact = snapshot.named_tensors(module, held), []
        for name in saved["frozen"].keys() & tensors.keys():
            value, is_exact = self._frozen[key].value_for(name, saved["frozen"][name], tensors[name])
            inexact += [] if is_exact else [name]
            if value is not None:
                snapshot.set_value(module, name, tensors[name], value)
        layout.restore_extra_state(saved["layout"], module)
        if inexact and not in_trial(self._trainer):
            self._warn(
                f"The frozen tensor {min(inexact)!r}{f' and {len(inexact) - 1} more' * (len(inexact) > 1)} could not "
                "go back all the way with the model. A large frozen tensor is copied only once it has been seen to "
                "change, so it now holds its earliest known value. Later snapshots hold it exactly.",
                topic="frozen tensors",
            )

    def adopt(self, saved: SavedState) -> None:
        """Take up a state from a checkpoint, which lacks the frozen values that the model itself holds."""
        for key, module in saved["modules"].items():
            self._frozen[key].share(module["frozen"])

    def _scheduled_keys(self) -> set[str]:
        names = [spec.rule.hyperparameter for _, spec in specs_in(self._trainer)]
        return {*names, *(name.rpartition(".")[0] for name in names)}


def for_checkpoint(saved: SavedState, trainer: Trainer) -> SavedState:
    """Return a saved state without the frozen values that the checkpoint holds anyway."""
    modules = dict(saved["modules"])
    for key, parts in _modules(trainer).items():
        if key in modules and modules[key]["frozen"]:
            entries = frozen.without_unchanged_values(modules[key]["frozen"], snapshot.named_tensors(*parts))
            modules[key] = modules[key] | {"frozen": entries}
    return saved | {"modules": modules}


def model_only(saved: SavedState) -> SavedState:
    """Return a saved state without the weight averages and the scaler, which `training_step` does not use."""
    return saved | {"modules": {MODEL: saved["modules"][MODEL]}, "callbacks": {}, "scaler": None}


def with_weights_of(saved: SavedState, present: SavedState) -> SavedState:
    """Return the present state with a saved model in it, for a replay.

    A buffer that holds a single number keeps its present value. It often counts steps for a warmup within the loss,
    and two sets of weights must be judged by the same loss.
    """
    then, now = saved["modules"][MODEL], present["modules"][MODEL]
    buffers = {f"{prefix}.{name}".lstrip(".") for prefix, entry in now["layout"].items() for name in entry["shapes"]}
    tensors = {}
    for name, entry in then["tensors"].items():
        live = now["tensors"].get(name, {"states": {}})
        is_counter = name in buffers and "value" in live and live["value"].numel() == 1
        tensors[name] = live if is_counter else entry | {"states": live["states"]}
    return present | {"modules": {MODEL: then | {"tensors": tensors}}}


def has_built_something(saved: SavedState, trainer: Trainer) -> bool:
    """Say whether the model has new buffers since a state was saved, or has set a flag such as `is_initialized`."""
    for name, module in trainer.lightning_module.named_modules():
        then = saved["modules"][MODEL]["layout"].get(name)
        if then is None or then["shapes"] != layout.shapes_in(layout.buffers_of(module)):
            return True
        if any(value is False and vars(module).get(key) is True for key, value in then["scalars"].items()):
            return True
    return False


def from_snapshot(tensors: snapshot.Snapshot) -> SavedState:
    """Return a saved state for what release 0.2.0 saved, which was the model's tensors alone."""
    model = {"tensors": tensors, "frozen": {}, "layout": {}}
    return {"modules": {MODEL: model}, "optimizers": [], "callbacks": {}, "scaler": None}


def _modules(trainer: Trainer) -> dict[str, tuple[nn.Module, Sequence[Optimizer]]]:
    others: dict[str, tuple[nn.Module, Sequence[Optimizer]]] = {
        k: (m, []) for k, m in averages.modules(trainer).items()
    }
    return {MODEL: (trainer.lightning_module, trainer.optimizers)} | others


def _trained(held: Sequence[Optimizer]) -> set[Tensor]:
    return {each for each in snapshot.parameters_of(*held) if each.requires_grad and not is_lazy(each)}


def _may_be_frozen(tensor: Tensor) -> bool:
    return is_lazy(tensor) or isinstance(tensor, nn.Parameter) or tensor.numel() > _LARGE_BUFFER


def _check_extra_state(name: str, module: nn.Module) -> None:
    title = f"{name or 'the model'} ({type(module).__name__})"
    if type(module).set_extra_state is nn.Module.set_extra_state:
        raise ValueError(f"The extra state of {title} cannot go back in time. Give it a set_extra_state method.")
    try:
        on_host(module.get_extra_state())
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"The extra state of {title} cannot be copied: {error}. Let it hold only tensors and plain values."
        ) from error
