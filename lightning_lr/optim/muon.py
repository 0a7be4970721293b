"""`muon_split`: the parameters that Muon should train, and the rest."""

from torch import nn

from lightning_lr.optim import depths
from lightning_lr.optim.depths import Blocks
from lightning_lr.optim.sharding import Dimensions


def muon_split(model: nn.Module, blocks: Blocks | None = None) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Split the trainable parameters into the hidden weight matrices, and all others.

    Embeddings, the head, weights that are tied to those, biases, norms and convolution kernels are among the others.

    Args:
        model: Any module, such as a LightningModule.
        blocks: The hidden blocks or their container, as modules or names. By default they are found as for
            `param_groups`. In a model with no stack of blocks, all but the first and the last layer are hidden.

    Returns:
        The hidden matrices for Muon, and the other parameters for an optimizer such as AdamW.

    Raises:
        ValueError: If `blocks` is not in the model, or there is no hidden matrix.

    Example:
        >>> from torch import nn
        >>> from lightning_lr import muon_split
        >>> hidden, others = muon_split(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5), nn.Linear(5, 9)))
        >>> [tuple(each.shape) for each in hidden], len(others)
        ([(5, 4)], 4)
    """
    dimensions = Dimensions(model)
    matrices: dict[str, nn.Parameter] = {}
    outer: set[nn.Parameter] = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 2 and not dimensions.is_vector(module, name, parameter):
                matrices[f"{prefix}.{name}".lstrip(".")] = parameter
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                outer.add(parameter)
    inside = depths.block_names(model, blocks)
    kernels = {each.weight for each in model.modules() if isinstance(each, nn.Conv1d | nn.Conv2d | nn.Conv3d)}
    flat = set(matrices.values())
    layers = [each for each in model.parameters() if each in kernels or each in flat]
    for name, parameter in matrices.items():
        is_in_a_block = any(name.startswith(f"{block}.") for block in inside)
        is_at_an_end = parameter is layers[0] or parameter is layers[-1] or depths.is_named_as_an_end(name)
        if not is_in_a_block and (inside or is_at_an_end):
            outer.add(parameter)
    hidden = set(matrices.values()) - outer
    trainable = [each for each in model.parameters() if each.requires_grad]
    if not hidden.intersection(trainable):
        raise ValueError(
            f"{type(model).__name__} has no trainable matrix between its first and its last layer. Name the hidden "
            "layers in blocks=, or train it with AdamW alone."
        )
    return [each for each in trainable if each in hidden], [each for each in trainable if each not in hidden]
