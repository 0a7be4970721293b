"""Notices whether a trial has changed the user's own model."""

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_lr.optim.tensors import fingerprint
from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.state.buffers import Buffers
from lightning_lr.trainer.state.parts import Gradients, Moment


class Original:
    """Knows a model as it was before the search."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = Moment(Buffers(model), Gradients(model))
        self._fingerprint = self._present_fingerprint()

    def _present_fingerprint(self) -> list[object]:
        tensors = [*self._model.parameters(), *self._model.buffers()]
        values = [
            None if is_lazy(each) else (fingerprint(each), each.is_leaf and each.grad is None) for each in tensors
        ]
        hooks = [held for each in self._model.modules() for name, held in vars(each).items() if name.endswith("hooks")]
        hooks += [held for each in tensors for held in internals.gradient_hooks(each)]
        return [*values, sum(len(each) for each in hooks if isinstance(each, dict))]

    def has_changed(self) -> bool:
        return self._present_fingerprint() != self._fingerprint

    def mend(self) -> bool:
        """Say whether the model has changed. If so, put back what a stray forward or backward pass would change."""
        if not self.has_changed():
            return False
        self._before.restore()
        return True
