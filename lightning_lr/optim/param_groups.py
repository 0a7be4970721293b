"""`param_groups`: named groups with weight decay and layer-wise rates, for any torch optimizer."""

import weakref
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_lr.optim.depths import Blocks, parameter_depths
from lightning_lr.optim.sharding import Dimensions, unwrapped
from lightning_lr.schedules import checks


class _GroupToBe(NamedTuple):
    """The group that a frozen parameter would have had."""

    name: str
    lr: float
    companion_lr: float
    weight_decay: float
    companion: "weakref.ref[nn.Parameter]"  # One that got a group in the same call. It tells the optimizer.


_LEFT_OUT: Any = WeakIdKeyDictionary()  # A `_GroupToBe` for each frozen parameter.


def param_groups(
    model: nn.Module,
    lr: float,
    weight_decay: float = 0.0,
    layer_decay: float = 1.0,
    *,
    blocks: Blocks | None = None,
    no_decay: Iterable[str] = (),
    include_frozen: bool = False,
) -> list[dict[str, Any]]:
    """Groups that hold every trainable parameter once, the head's first.

    With `n` blocks, the head has `lr`, the last block `lr * layer_decay`, and the embeddings
    `lr * layer_decay ** (n + 1)`. Biases, norms and what `no_weight_decay()` lists have no weight decay.

    Args:
        model: Any module, such as a LightningModule.
        lr: The head's rate.
        weight_decay: For the parameters that take it.
        layer_decay: Each block's rate as a share of the next one's.
        blocks: The blocks from input to output, or their container, as modules or names. Found by default.
        no_decay: Names of further parameters or modules without weight decay.
        include_frozen: Hold frozen parameters too. Otherwise a `ScheduleCallback` adds them once they are unfrozen.

    Returns:
        The groups, each with its `name`, `params`, `lr` and `weight_decay`, to give to an optimizer.

    Raises:
        ValueError: If a name is not in the model, or `layer_decay` cannot find the blocks.

    Example:
        >>> from lightning_lr import param_groups
        >>> from lightning_lr.demo import DemoModel
        >>> {group["name"]: group["lr"] for group in param_groups(DemoModel(), lr=1.0, layer_decay=0.5)}
        {'head': 1.0, 'block_1': 0.5, 'block_0': 0.25}
    """
    lr = checks.number("lr", lr)
    weight_decay = checks.number("weight_decay", weight_decay)
    layer_decay = checks.number("layer_decay", layer_decay, above=0, at_most=1)
    exempt = _without_decay(model, [no_decay] if isinstance(no_decay, str) else list(no_decay))
    depths, top = parameter_depths(model, blocks) if layer_decay < 1 else ({}, 0)

    members: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        below_head = top - depths.get(parameter, top)
        members.setdefault((below_head, weight_decay > 0 and parameter in exempt), []).append(parameter)
    held = [parameter for parameter in model.parameters() if parameter.requires_grad or include_frozen]
    if not held:
        raise ValueError(f"{type(model).__name__} has no trainable parameter: unfreeze some first.")

    companion = held[0]
    companion_lr = lr * layer_decay ** (top - depths.get(companion, top))
    groups = []
    for (below_head, undecayed), parameters in sorted(members.items()):
        layer = {0: "head", top: "embeddings"}.get(below_head, f"block_{top - below_head - 1}") if top else ""
        plain = "decay" if weight_decay else "all"
        name = f"{layer}_no_decay".lstrip("_") if undecayed else layer or plain
        rate = lr * layer_decay**below_head
        decay = 0.0 if undecayed else weight_decay
        own = [parameter for parameter in parameters if parameter.requires_grad or include_frozen]
        if own:
            groups.append({"name": name, "params": own, "lr": rate, "weight_decay": decay})
        for parameter in parameters:
            _LEFT_OUT.pop(parameter, None)
            if not parameter.requires_grad and not include_frozen:
                _LEFT_OUT[parameter] = _GroupToBe(name, rate, companion_lr, decay, weakref.ref(companion))
    return groups


def was_left_out(parameter: nn.Parameter) -> bool:
    """Say whether `param_groups` has left this parameter out because it was frozen."""
    return parameter in _LEFT_OUT


def add_left_out(optimizer: Optimizer, parameters: list[nn.Parameter], peaks: Mapping[int, float]) -> None:
    """Add the groups that `param_groups` would have given these parameters, if this optimizer has its other groups.

    They keep their ratio to those. `peaks` has each scheduled group's peak by its index.
    """
    indices = {id(each): index for index, group in enumerate(optimizer.param_groups) for each in group["params"]}
    members: dict[tuple[str, float, float], list[nn.Parameter]] = {}
    for parameter in parameters:
        group: _GroupToBe = _LEFT_OUT[parameter]
        if (index := indices.get(id(group.companion()))) is not None:
            factor = peaks[index] / group.companion_lr if index in peaks and group.companion_lr else 1.0
            members.setdefault((group.name, group.lr * factor, group.weight_decay), []).append(parameter)
    for (name, lr, weight_decay), own in members.items():
        optimizer.add_param_group({"name": name, "params": own, "lr": lr, "weight_decay": weight_decay})


def _without_decay(model: nn.Module, named: list[str]) -> set[nn.Parameter]:
    exempt: set[nn.Parameter] = set()
    for name in named:
        found = _matching(model, name)
        if not found:
            known = [unwrapped(name) for name, _ in model.named_parameters()]
            raise ValueError(f"no_decay names {name!r}, which the model lacks.{checks.suggestion(name, known)}")
        exempt |= found
    dimensions = Dimensions(model)
    for module in model.modules():
        listing = getattr(module, "no_weight_decay", None)
        for name in listing() if callable(listing) else ():
            exempt |= _matching(module, name)
        # Norms come under many class names. A wrapped weight, as in weight_norm, is not one.
        is_norm = "Norm" in type(module).__name__ and next(module.children(), None) is None
        for name, parameter in module.named_parameters(recurse=False):
            if is_norm or name == "bias" or dimensions.is_vector(module, name, parameter):
                exempt.add(parameter)
    return exempt


def _matching(module: nn.Module, wanted: str) -> set[nn.Parameter]:
    named = module.named_parameters(remove_duplicate=False)
    spelt = [(spelling, parameter) for name, parameter in named for spelling in (name, unwrapped(name))]
    return {parameter for name, parameter in spelt if fnmatchcase(name, wanted) or name.startswith(f"{wanted}.")}
