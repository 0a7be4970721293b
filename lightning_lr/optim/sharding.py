"""Finds the names and shapes that parameters had before FSDP or ZeRO-3 flattened them and wrapped their modules."""

import re

from torch import nn

from lightning_lr.schedules import checks

_WRAPPERS = re.compile(r"(^|\.)(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)(?=\.|$)")
_WITH_MATRICES = (
    nn.Linear,
    nn.Bilinear,
    nn.Embedding,
    nn.EmbeddingBag,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).lstrip(".")


def _trainer_of(model: nn.Module) -> object:
    try:
        return model.trainer
    except (AttributeError, RuntimeError):  # It is no LightningModule, or has no Trainer yet.
        return None


class Dimensions:
    """Tells the vectors among a model's parameters from the matrices."""

    def __init__(self, model: nn.Module) -> None:
        # Lightning's outermost FSDP wrapper lies around the LightningModule, so only the Trainer leads to it.
        outermost = getattr(_trainer_of(model), "model", None)
        wrappers = [*model.modules(), *([outermost] if outermost is not None else [])]
        flat = [each for wrapper in wrappers if (each := getattr(wrapper, "_flat_param", None)) is not None]
        self._original = {
            parameter: len(shape)
            for each in flat
            for parameter, shape in zip(each._params or (), each._shapes, strict=False)
        }

    def is_vector(self, module: nn.Module, name: str, parameter: nn.Parameter) -> bool:
        if parameter in self._original:
            return self._original[parameter] <= 1
        if hasattr(parameter, "ds_shape"):
            return len(parameter.ds_shape) <= 1
        if isinstance(module, _WITH_MATRICES) and "weight" in name:
            return False
        if parameter.ndim > 1 or not getattr(parameter, "_fsdp_flattened", False):
            return parameter.ndim <= 1
        if "weight" not in name and "bias" not in name:
            checks.warn(
                f"FSDP has flattened the parameter {name!r} of {type(module).__name__}, so param_groups takes it for "
                "a vector and gives it no weight decay. Pass the LightningModule itself, whose shapes can be found."
            )
        return "weight" not in name or isinstance(module, nn.PReLU)
