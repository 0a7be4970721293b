"""Finds how deep each parameter lies: 0 for the embeddings, 1 to `n` for the blocks, and `n + 1` for the head."""

import re
from collections.abc import Sequence

from torch import nn

from lightning_lr.optim.sharding import unwrapped
from lightning_lr.schedules import checks

Blocks = str | nn.Module | Sequence[str | nn.Module]

_HEAD = re.compile(r"(^|_)(head|heads|classifier|pooler|logits)($|_)")
_EMBEDDING = re.compile(r"embed|(^|_)(emb|wte|wpe|stem|cls_token)($|_)")


def parameter_depths(model: nn.Module, blocks: Blocks | None) -> tuple[dict[nn.Parameter, int], int]:
    """Return the depth of each parameter, and that of the head. A tied parameter takes its lowest depth."""
    names = _found_blocks(model) if blocks is None else _named_blocks(model, blocks)
    top = len(names) + 1
    depths: dict[nn.Parameter, int] = {}
    passed = 0
    for name, parameter in model.named_parameters(remove_duplicate=False):
        inside = next((depth for depth, block in enumerate(names, 1) if name.startswith(f"{block}.")), None)
        passed = inside or passed
        depth = inside or _outside_depth(name, names, passed)
        depths[parameter] = min(depth, depths.get(parameter, top))
    return depths, top


def _outside_depth(name: str, blocks: list[str], passed: int) -> int:
    """Return the depth of a parameter outside the blocks. Its name decides if it can, and otherwise its position."""
    path = name.split(".")
    blocks_path = blocks[0].split(".")
    shared = next((i for i, (a, b) in enumerate(zip(path, blocks_path, strict=False)) if a != b), 0)
    own = [part.lower() for part in path[shared:]]
    if any(_HEAD.search(part) for part in own):
        return len(blocks) + 1
    if any(_EMBEDDING.search(part) for part in own):
        return 0
    if passed == len(blocks):
        return len(blocks) + 1
    if passed == 0 and shared == 0 and len(blocks_path) > 2:
        raise ValueError(
            f"layer_decay cannot tell whether {name!r} comes before or after the blocks in "
            f"{blocks_path[0]!r}. Register it after them if it is a head, or have 'head' or 'embed' in its name."
        )
    return passed


def block_names(model: nn.Module, blocks: Blocks | None) -> list[str]:
    """Return the names of the given blocks, or else of those in every stack."""
    return (
        [name for stack in _stacks_in(model).values() for name in stack]
        if blocks is None
        else _named_blocks(model, blocks)
    )


def is_named_as_an_end(name: str) -> bool:
    """Say whether a parameter's name is that of a head or an embedding."""
    return any(_HEAD.search(part) or _EMBEDDING.search(part) for part in name.lower().split("."))


def _stacks_in(model: nn.Module) -> dict[str, list[str]]:
    stacks: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        outermost = not any(name.startswith(f"{stack}.") or not stack for stack in stacks)
        if outermost and _is_stack(module):
            stacks[name] = [prefix + child for child, _ in module.named_children()]
    return stacks


def _found_blocks(model: nn.Module) -> list[str]:
    stacks = _stacks_in(model)
    if len(stacks) != 1:
        found = f"several stacks of blocks ({', '.join(stacks)})" if stacks else "no stack of like blocks"
        raise ValueError(
            f"layer_decay found {found} in {type(model).__name__}. Name the blocks from input to output, "
            'as in blocks="encoder.layer" or blocks=["stage1", "stage2"].'
        )
    return next(iter(stacks.values()))


def _is_stack(module: nn.Module) -> bool:
    """Say whether a module is a container of blocks: modules of one class, whose children have parameters."""
    if not isinstance(module, nn.ModuleList | nn.Sequential) or len({type(child) for child in module}) != 1:
        return False
    return all(any(any(True for _ in part.parameters()) for part in child.children()) for child in module)


def _named_blocks(model: nn.Module, blocks: Blocks) -> list[str]:
    modules = dict(model.named_modules())
    paths = {id(module): name for name, module in modules.items()}
    unwrapped_paths: dict[str, str] = {unwrapped(name): name for name in modules}

    def path(block: str | nn.Module) -> str:
        name = unwrapped_paths.get(block, block) if isinstance(block, str) else paths.get(id(block))
        if name not in modules or name is None:
            hint = checks.suggestion(block, modules) if isinstance(block, str) else ""
            raise ValueError(f"blocks names {checks.brief(block)}, which is not a module of the model.{hint}")
        return name

    if not isinstance(blocks, str | nn.Module):
        return [path(block) for block in checks.items("blocks", blocks, '["stage1", "stage2"]')]
    container = path(blocks)
    children = [name for name, child in modules[container].named_children() if any(True for _ in child.parameters())]
    if not children:
        raise ValueError(f"blocks={container!r} holds no modules with parameters: name their container, or list them.")
    return [f"{container}.{child}".lstrip(".") for child in children]
