"""`CombinedOptimizer`: several optimizers as one, so that Lightning can step them by itself."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from lightning_lr.schedules import checks

PART = "part"  # The key under which a group names its optimizer.


class CombinedOptimizer(Optimizer):
    """Steps several optimizers as one, such as Muon for the hidden matrices and AdamW for the rest.

    Lightning's accumulation, clipping and gradient scaler then work as usual. Each group has a `"part"` key with the
    class name of its optimizer. A group that is added later goes to the last part, unless it names another.

    Args:
        *optimizers: The parts. Each parameter belongs to one of them.

    Attributes:
        parts: The optimizers by name. A second of one class is named as in "AdamW-2".

    Raises:
        TypeError: If a part is no optimizer.
        ValueError: If parts share a parameter, or one needs a closure.

    Example:
        >>> import torch
        >>> from lightning_lr import CombinedOptimizer
        >>> layer = torch.nn.Linear(2, 2)
        >>> optimizer = CombinedOptimizer(torch.optim.SGD([layer.weight], 0.1), torch.optim.AdamW([layer.bias]))
        >>> [(group["part"], group["lr"]) for group in optimizer.param_groups]
        [('SGD', 0.1), ('AdamW', 0.001)]
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        _check(optimizers)
        self.parts: dict[str, Optimizer] = {}
        for optimizer in optimizers:
            name = type(optimizer).__name__
            alike = sum(type(each).__name__ == name for each in self.parts.values())
            self.parts[f"{name}-{alike + 1}" if alike else name] = optimizer
        self._groups: list[dict[str, Any]] = []
        state = {key: value for each in optimizers for key, value in each.state.items()}
        groups = self.param_groups
        # `Optimizer.__init__` would add each group again. Unpickling sets up the same hooks.
        self.__setstate__({"defaults": {}, "state": defaultdict(dict, state), "param_groups": groups})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups of all parts, in the order in which they were added."""
        if len(self._groups) != sum(len(part.param_groups) for part in self.parts.values()):
            known = set(map(id, self._groups))
            for name, part in self.parts.items():
                for group in (each for each in part.param_groups if id(each) not in known):
                    group[PART] = name
                    self._groups.append(group)
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups[:] = groups
        for name, part in self.parts.items():
            part.param_groups = [group for group in groups if self._part_of(group) == name]

    def _part_of(self, group: dict[str, Any]) -> str:
        name = str(group.get(PART, list(self.parts)[-1]))
        if name not in self.parts:
            raise ValueError(f"A group names the part {name!r}, but the parts are {', '.join(self.parts)}.")
        return name

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts, "_groups": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give the parts the new state and groups. torch calls this when it loads a `state_dict` too."""
        super().__setstate__({key: value for key, value in state.items() if key != "param_groups"})
        self.param_groups = list(state["param_groups"])
        for part in self.parts.values():
            part.state = self.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the part that its `"part"` key names, or else to the last.

        Args:
            param_group: As for any optimizer.

        Raises:
            ValueError: If another part has one of its parameters.
        """
        part = self.parts[self._part_of(param_group)]
        part.add_param_group(param_group)
        try:
            _check(tuple(self.parts.values()))
        except ValueError:
            part.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step each part in turn.

        Args:
            closure: Computes the loss and the gradients. It is called once, before any part steps.

        Returns:
            What the closure returns.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for part in self.parts.values():
            part.step()
        return loss


def _check(optimizers: tuple[Optimizer, ...]) -> None:
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(f"CombinedOptimizer takes optimizers, as in (muon, adamw), and got {checks.brief(optimizers)}.")
    owners: dict[int, Optimizer] = {}
    for optimizer in optimizers:
        name = type(optimizer).__name__
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if isinstance(optimizer, LBFGS) or (closure is not None and closure.default is closure.empty):
            raise ValueError(f"{name} needs a closure, which the parts cannot share. Use manual optimization for it.")
        if isinstance(optimizer, CombinedOptimizer):
            raise ValueError("A CombinedOptimizer cannot be a part of another: give all the optimizers to one.")
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if shared := own & owners.keys():
            other = type(owners[min(shared)]).__name__
            raise ValueError(f"{other} and {name} share {len(shared)} parameter(s). Give each parameter to one part.")
        owners |= dict.fromkeys(own, optimizer)
