"""DDP averages only the gradients of the parameters that were trainable when Lightning wrapped the model.

Each rank would train a late group on its own batches, and the ranks would drift apart. Seen from Lightning 2.4 to
2.6.6.
"""

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel


class UnsyncedGradients:
    """Averages the gradients that DDP leaves out."""

    def __init__(self) -> None:
        self._frozen_at_first: list[torch.Tensor] = []

    def note_frozen(self, trainer: Trainer) -> None:
        """Call this in `on_fit_start`, before anything is unfrozen. Later calls change nothing."""
        if isinstance(trainer.model, DistributedDataParallel) and trainer.world_size > 1 and not self._frozen_at_first:
            self._frozen_at_first = [each for each in trainer.lightning_module.parameters() if not each.requires_grad]

    def average(self) -> None:
        """Call this after each backward pass, on all ranks. Averaging a sum of averages again does not change it."""
        gradients = [each.grad for each in self._frozen_at_first if each.requires_grad and each.grad is not None]
        for gradient in gradients:
            gradient.div_(torch.distributed.get_world_size())
        for work in [torch.distributed.all_reduce(gradient, async_op=True) for gradient in gradients]:
            work.wait()
