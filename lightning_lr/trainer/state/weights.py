"""The tensors of the model and of its averages, with each weight's optimizer state, as a part."""

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_lr.optim import snapshot
from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.reporter import warn
from lightning_lr.trainer.state import frozen, layout
from lightning_lr.trainer.state.frozen import FrozenWeights
from lightning_lr.trainer.trials import in_trial

SavedWeights = dict[str, dict[str, Any]]
"""For each module's key, its "tensors", its "frozen" entries and its "layout"."""

MODEL = "model"  # Its key among the modules, beside those of the weight averages.
_LARGE_BUFFER = 2**20  # Elements. A larger buffer is often a frozen weight, and is treated as one.


class Weights:
    """Copies the trained tensors to the host, and watches the frozen ones. `averages` gives the other modules."""

    def __init__(self, trainer: Trainer, averages: Callable[[], dict[str, nn.Module]]) -> None:
        self._trainer = trainer
        self._averages = averages
        self._frozen: dict[str, FrozenWeights] = defaultdict(FrozenWeights)
        self._readiness: object = None
        self._first_step: int | None = None
        self._constants: Mapping[Tensor, Tensor] | None = None

    def of_the_model(self, constants: Mapping[Tensor, Tensor]) -> "Weights":
        """Return this part without the averages. It shares what is known of the frozen tensors."""
        part = copy.copy(self)
        part._averages = dict
        part._constants = constants
        return part

    def _modules(self) -> dict[str, tuple[nn.Module, Sequence[Optimizer]]]:
        model = self._trainer.lightning_module
        return {MODEL: (model, self._trainer.optimizers), **{key: (each, []) for key, each in self._averages().items()}}

    def _tensors(self) -> dict[str, dict[str, Tensor]]:
        return {key: snapshot.named_tensors(*parts) for key, parts in self._modules().items()}

    def start(self) -> None:
        if self._first_step is None:
            self._first_step = self._trainer.global_step
            self._look_at_frozen()

    def before_update(self) -> None:
        """Copy the weights that have just been unfrozen or made, since the coming update changes them."""
        if self._first_step is None:
            return
        if self._trainer.global_step - self._first_step in (1, 2):  # A teacher that follows its student has moved.
            self._look_at_frozen()
        if self._readiness != self._flags():
            trained = self._trained()
            names = {name for name, tensor in self._tensors()[MODEL].items() if tensor in trained}
            for key, weights in self._frozen.items():
                weights.copy_before_training(names if key == MODEL else {*names, *(f"module.{n}" for n in names)})
            self._readiness = self._flags()

    def _flags(self) -> object:
        return self._frozen[MODEL].readiness(), [len(each.param_groups) for each in self._trainer.optimizers]

    def _trained(self) -> set[Tensor]:
        held = snapshot.parameters_of(*self._trainer.optimizers)
        return {each for each in held if each.requires_grad and not is_lazy(each)}

    def _look_at_frozen(self, leave_out: Container[Tensor] = frozenset()) -> dict[str, dict[str, frozen.Entry]]:
        trained = self._trained()
        tensors = self._tensors()
        untrained = {name: tensor for name, tensor in tensors[MODEL].items() if tensor not in trained}
        names = {name for name, tensor in untrained.items() if _may_be_frozen(tensor) and tensor not in leave_out}
        entries = {}
        for key, own in tensors.items():  # The average of a frozen weight is frozen too.
            still = {n: t for n, t in own.items() if (n if key == MODEL else n.removeprefix("module.")) in names}
            entries[key] = self._frozen[key].entries(still, trained)
        return entries

    def take(self, constants: Mapping[Tensor, Tensor] | None = None) -> SavedWeights:
        """Copy the weights. With `constants`, which are on the host already, every other buffer is copied too."""
        constants = self._constants if constants is None else constants
        buffers = set() if constants is None else set(self._trainer.lightning_module.buffers())
        entries = self._look_at_frozen(leave_out={each for each in buffers if not is_lazy(each)})
        constants = constants or {}
        taken: SavedWeights = {}
        for key, (module, held) in self._modules().items():
            shared = {name: constants[each] for name, each in module.named_buffers() if each in constants}
            tensors = snapshot.take(module, held, leave_out={*entries[key], *shared})
            for name, value in shared.items():
                tensors[name]["value"] = value
            taken[key] = {"tensors": tensors, "frozen": entries[key], "layout": layout.take(module)}
        return taken

    def restore(self, saved: SavedWeights) -> None:
        internals.free_gathered_weights(self._trainer)
        for key, (module, held) in self._modules().items():
            if key in saved:
                layout.restore_buffers(saved[key]["layout"], module, saved[key]["tensors"])
                snapshot.restore(saved[key]["tensors"], module, held)
                self._restore_frozen(key, saved[key]["frozen"], module, held)
                layout.restore_extra_state(saved[key]["layout"], module)

    def _restore_frozen(
        self, key: str, entries: dict[str, frozen.Entry], module: nn.Module, held: Sequence[Optimizer]
    ) -> None:
        tensors = snapshot.named_tensors(module, held)
        inexact = []
        for name in entries.keys() & tensors.keys():
            value, is_exact = self._frozen[key].value_for(name, entries[name], tensors[name])
            if value is not None:
                snapshot.set_value(module, name, tensors[name], value)
            if not is_exact:
                inexact.append(name)
        if inexact and not in_trial(self._trainer):
            others = f" and {len(inexact) - 1} more" if len(inexact) > 1 else ""
            warn(
                self._trainer,
                f"The frozen tensor {min(inexact)!r}{others} could not go back all the way with the model. A large "
                "frozen tensor is copied only once it has been seen to change, so it now holds its earliest known "
                "value. Later snapshots hold it exactly.",
                topic="frozen tensors",
            )

    def adopt(self, saved: SavedWeights) -> None:
        """Take up the weights of a checkpoint, which lack the frozen values that the model itself holds."""
        for key, tensors in self._tensors().items():
            if key in saved:
                self._frozen[key].share(saved[key]["frozen"], tensors)

    def without_unchanged(self, saved: SavedWeights) -> SavedWeights:
        """Return saved weights without the frozen values that the modules still hold."""
        shorter = dict(saved)
        for key, parts in self._modules().items():
            if key in saved and saved[key]["frozen"]:
                entries = frozen.without_unchanged_values(saved[key]["frozen"], snapshot.named_tensors(*parts))
                shorter[key] = saved[key] | {"frozen": entries}
        return shorter


def for_a_replay(saved: SavedWeights, present: SavedWeights) -> SavedWeights:
    """Return a saved model with the present optimizer state.

    A buffer that holds a single number keeps its present value. It often counts steps for a warmup within the loss,
    and two sets of weights must be judged by the same loss.
    """
    now = present[MODEL]
    buffers = {f"{prefix}.{name}".lstrip(".") for prefix, entry in now["layout"].items() for name in entry["shapes"]}
    tensors = {}
    for name, entry in saved[MODEL]["tensors"].items():
        live = now["tensors"].get(name, {"states": {}})
        is_counter = name in buffers and "value" in live and live["value"].numel() == 1
        tensors[name] = live if is_counter else entry | {"states": live["states"]}
    return {MODEL: saved[MODEL] | {"tensors": tensors}}


def part_of_the_way(saved: SavedWeights, present: SavedWeights, names: Iterable[str], share: float) -> SavedWeights:
    """Return the present model, but with some weights at that share of the way from their saved values."""
    tensors = dict(present[MODEL]["tensors"])
    for name, (then, now) in values_of(saved, present, names).items():
        tensors[name] = tensors[name] | {"value": then.lerp(now, share) if share else then}
    return {MODEL: present[MODEL] | {"tensors": tensors}}


def values_of(saved: SavedWeights, present: SavedWeights, names: Iterable[str]) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the saved and the present value of each of those weights that has both, in one shape."""
    pairs = {name: [each[MODEL]["tensors"].get(name, {}).get("value") for each in (saved, present)] for name in names}
    whole = {name: (then, now) for name, (then, now) in pairs.items() if then is not None and now is not None}
    return {name: (then, now) for name, (then, now) in whole.items() if then.shape == now.shape}


def _may_be_frozen(tensor: Tensor) -> bool:
    return is_lazy(tensor) or isinstance(tensor, nn.Parameter) or tensor.numel() > _LARGE_BUFFER
