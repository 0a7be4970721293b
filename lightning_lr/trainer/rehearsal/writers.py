"""Reads from a callback's source whether it writes to the model, the optimizer or the batch."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from lightning_lr.trainer.adapters import internals

_IN_TRAINING = ("on_train_start", "on_train_epoch_", "on_train_batch_", "on_before_", "on_after_", "on_validation_")
# What these return is a part of what they were called on, or with.
_ALIASING = {"parameters", "modules", "children", "buffers", "values", "items", "detach", "zip", "enumerate", "list"}
_WRITING = {"freeze", "unfreeze", "add_param_group", "load_state_dict", "setattr", "register_hook", "step", "apply"}
_NO_TRAINING_STATE = {"should_stop", "callback_metrics", "logger", "loggers", "experiment"}


@functools.cache
def writes(callback_class: Any) -> bool:
    """Say whether a hook of training plainly changes one of its arguments. Code that has no source shows nothing."""
    methods = {each.name: each for cls in reversed(callback_class.__mro__) for each in _methods_of(cls)}
    hooks = [each for name, each in methods.items() if name.startswith(_IN_TRAINING)]
    return any(_writes(hook, {each.arg for each in hook.args.args[1:]}, methods) for hook in hooks)


def hooks_write(callback: object) -> bool:
    """Say the same of the functions that a `LambdaCallback` was given."""
    hooks = [each for name, each in vars(callback).items() if name.startswith(_IN_TRAINING)]
    parsed = [function for hook in hooks for function in _parsed(hook)]
    return any(_writes(each, {argument.arg for argument in each.args.args}, {}) for each in parsed)


def _parsed(function: Any) -> list[Any]:
    """Return the definitions that begin on a function's first line. A lambda's own lines may not parse alone."""
    try:
        lines, _ = inspect.findsource(function)
        nodes = ast.walk(ast.parse("".join(lines)))
        first = function.__code__.co_firstlineno
        return [each for each in nodes if isinstance(each, ast.FunctionDef | ast.Lambda) and each.lineno == first]
    except (AttributeError, OSError, TypeError, SyntaxError):
        return []


def _methods_of(cls: type) -> list[ast.FunctionDef]:
    try:
        source = "" if internals.is_lightnings(cls) else textwrap.dedent(inspect.getsource(cls))
        return [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.FunctionDef)]
    except (OSError, TypeError, SyntaxError):
        return []


def _writes(function: ast.FunctionDef, given: set[str], methods: dict[str, ast.FunctionDef]) -> bool:
    """Say whether a function writes to one of the `given` names, to a part of one, or lets another method do so."""
    names = _with_aliases(function, given)
    nodes = list(ast.walk(function))
    parts = [each for each in nodes if isinstance(each, ast.Attribute | ast.Subscript)]
    targets = [each for each in parts if isinstance(each.ctx, ast.Store)]
    changed = [each.target for each in nodes if isinstance(each, ast.AugAssign)]
    if any(_is_part(each, names) for each in (*targets, *changed)):
        return True
    return any(_call_writes(each, names, methods) for each in nodes if isinstance(each, ast.Call))


def _call_writes(call: ast.Call, names: set[str], methods: dict[str, ast.FunctionDef]) -> bool:
    name = _name_of(call)
    if name in methods and any(_is_part(each, names) for each in call.args):
        parameters = [each.arg for each in methods[name].args.args if each.arg not in ("self", "cls")]
        given = {parameter for parameter, each in zip(parameters, call.args, strict=False) if _is_part(each, names)}
        return _writes(methods[name], given, {key: each for key, each in methods.items() if key != name})
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_method = isinstance(call.func, ast.Attribute) and not ast.unparse(call.func).startswith(("torch.", "nn."))
    targets = [call.func] if is_method else call.args[:1]
    return (is_in_place or name in _WRITING) and any(_is_part(each, names) for each in targets)


def _with_aliases(function: ast.FunctionDef, given: set[str]) -> set[str]:
    names = set(given)
    for target, source in sorted(_assignments(function), key=lambda pair: pair[1].lineno):
        if _is_part(source, names) and isinstance(target, ast.Name | ast.Tuple):
            names |= {each.id for each in ast.walk(target) if isinstance(each, ast.Name)} - {"self"}
    return names


def _assignments(function: ast.FunctionDef) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(function):
        if isinstance(node, ast.For | ast.comprehension):
            yield node.target, node.iter
        elif isinstance(node, ast.Assign):
            yield node.targets[0], node.value


def _is_part(node: ast.expr, names: set[str]) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr not in _NO_TRAINING_STATE and _is_part(node.value, names)
    if isinstance(node, ast.Subscript):
        return _is_part(node.value, names)
    if isinstance(node, ast.Call) and _name_of(node).removeprefix("named_") in _ALIASING:
        return any(_is_part(each, names) for each in (node.func, *node.args))
    return isinstance(node, ast.Name) and node.id in names


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))
