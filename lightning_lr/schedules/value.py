"""Immutable settings that compare, print, pickle and become plain dicts by their constructor arguments."""

import abc
import copyreg
import functools
import inspect
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from lightning_lr.schedules.checks import brief, check_size, suggestion
from lightning_lr.schedules.functions import is_local, name_of, path_of
from lightning_lr.schedules.secrets import hide_in_path

MAX_DEPTH = 16
_TOO_DEEP = f"Schedules nest at most {MAX_DEPTH} deep. Put the parts side by side in one Chain or Product."
_TORCH_SAVE_PROTOCOL = 2
PICKLED = "lightning_lr"  # The key of our own part in the state of a pickled scheduler or callback.

T = TypeVar("T")
V = TypeVar("V", bound="Value")


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lightning_lr.")


def _name(cls: type) -> str:
    """For messages."""
    return cls.__name__.lstrip("_")


@functools.cache
def _parameters(cls: type) -> dict[str, tuple[inspect.Parameter, type]]:
    """Each constructor argument with the class that declares it, following `**keywords` to the bases."""
    found: dict[str, tuple[inspect.Parameter, type]] = {}
    for owner in cls.__mro__[:-1]:
        if "__init__" not in vars(owner):
            continue
        own = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        inherited = bool(found)
        for parameter in own:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(f"Give every argument of {owner.__name__} a keyword: it is saved by name.")
            if parameter.kind is not parameter.VAR_KEYWORD:
                kind = parameter.KEYWORD_ONLY if inherited else parameter.kind
                found.setdefault(parameter.name, (parameter.replace(kind=kind), owner))
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in own):
            break
    return found


def _has_own_default(parameter: inspect.Parameter, owner: type) -> bool:
    return _is_ours(owner) and parameter.default is not parameter.empty


class _ValueType(abc.ABCMeta):
    @property
    def __signature__(cls) -> inspect.Signature:
        return inspect.Signature([parameter for parameter, _ in _parameters(cls).values()])

    def _construct(cls, *args: Any, **kwargs: Any) -> Any:
        parameters = _parameters(cls)
        if unknown := [name for name in kwargs if name not in parameters]:
            raise TypeError(
                f"{_name(cls)} has no argument {brief(unknown[0])}.{suggestion(unknown[0], parameters)} "
                f"It takes: {', '.join(parameters)}."
            )
        # A config says null for a default. A user's own class may have a meaning for None.
        kwargs = {
            name: given
            for name, given in kwargs.items()
            if given is not None or not _has_own_default(*parameters[name])
        }
        value = super().__call__(*args, **kwargs)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        arguments = {}
        for name, (parameter, owner) in parameters.items():
            if name in given:
                # Our constructors store each argument in its normalized form; a user's may store anything.
                argument = getattr(value, name) if _is_ours(owner) else given[name]
                if type(argument) is not type(parameter.default) or argument != parameter.default:
                    arguments[name] = argument
        nested = list(_values_in(list(arguments.values())))
        depth = 1 + max((inner._depth for inner in nested), default=0)
        size = 1 + sum(inner._size for inner in nested)
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        check_size(cls.__name__, size - 1)  # Its parts, at all levels.
        vars(value).update(_arguments=arguments, _depth=depth, _size=size)
        return value

    if not TYPE_CHECKING:  # A type checker would take its arguments for those of every class.
        __call__ = _construct


class Value(metaclass=_ValueType):
    _arguments: dict[str, Any]
    _depth: int
    _size: int

    def __setattr__(self, name: str, value: object) -> None:
        if "_arguments" in vars(self):
            raise AttributeError(f"A {_name(type(self))} cannot be changed: build a new one to set {name}.")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"A {_name(type(self))} cannot be changed: build a new one without {name}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and type(other) is type(self) and other._arguments == self._arguments

    def __hash__(self) -> int:
        return hash((type(self), *self._arguments))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={_source(value)}" for name, value in self._arguments.items())
        return f"{_name(type(self))}({arguments})"

    def __copy__(self: V) -> V:
        return self

    def __deepcopy__(self: V, memo: object) -> V:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Checkpoints must open with weights_only=True, so they get the plain form and name no user code.
        return (unpickle, (self.to_dict(),)) if int(protocol) <= _TORCH_SAVE_PROTOCOL else _WithCode(self).__reduce__()

    def to_dict(self) -> dict[str, Any]:
        """Convert it to plain values.

        Returns:
            A dict with `class_path` and `init_args`, as in a LightningCLI config.
        """
        arguments = {name: plain(value) for name, value in self._arguments.items()}
        return {"class_path": _class_path(type(self)), "init_args": arguments}

    @classmethod
    def from_dict(cls: type[V], form: Mapping[str, Any]) -> V:
        """Build one from plain values. It imports nothing, and builds only subclasses that are already defined.

        Args:
            form: What `to_dict()` returned, or a Hydra node with a `_target_`.

        Returns:
            An equal object.

        Raises:
            ValueError: If the class is not known, or the form is not valid or too large.
        """
        check_form(form)
        form = _from_hydra(form)
        if not is_form(form):
            raise ValueError(f"{brief(form)} is not the dict form of a {cls.__name__}: it needs a 'class_path'.")
        built: V = _build(form, cls)
        return built


def as_value(cls: type[V], given: Any) -> V | None:
    """An optional argument of that class, from itself or its dict form."""
    if given is None or isinstance(given, cls):
        return given
    if is_form(given) or is_hydra_node(given):
        return cls.from_dict(given)
    raise TypeError(f"{cls.__name__.lower()}={brief(given)} is not valid: give {cls.__name__}(...) or None.")


def unpickle(form: dict[str, Any]) -> Any:
    """Checkpoints name this function, so it stays here. A class not defined in this process stays a dict."""
    try:
        return Value.from_dict(form)
    except UnknownClassError:
        return form


class _WithCode:
    """Pickles a value together with the user's functions and classes in it. It loads as the value itself."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self.value)
        arguments = self.value._arguments
        if any(map(is_local, arguments.values())):  # pickle refuses a lambda, so it is saved by its name.
            return unpickle, (self.value.to_dict(),)
        if _is_ours(cls):
            return unpickle, ({"class_path": _class_path(cls), "init_args": _with_code(arguments)},)
        return functools.partial(cls, **_with_code(arguments)), ()


def _with_code(item: Any) -> Any:
    if type(item) is dict:
        return {key: _with_code(inner) for key, inner in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(_with_code, item))
    return _WithCode(item) if isinstance(item, Value) else item


class KeepsCode:
    """A base for objects that hold schedules. `torch.save` of a whole one then keeps the user's code, as pickle does.

    The subclass's `__getstate__` puts its schedules under the key `PICKLED`.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[attr-defined, unused-ignore]
        assert isinstance(state, dict)
        if int(protocol) <= _TORCH_SAVE_PROTOCOL and PICKLED in state:
            state = state | {PICKLED: _with_code(state[PICKLED])}
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]


class UnknownClassError(ValueError):
    pass


def check_form(form: object) -> None:
    """Refuse what is too deep or too large, before anything recurses into it."""
    pending, seen = [(form, 0)], 0
    while pending:
        item, depth = pending.pop()
        if depth > 3 * MAX_DEPTH + 1:  # A level is a dict, its init_args and a list.
            raise ValueError(_TOO_DEEP)
        if isinstance(item, Mapping | list | tuple):
            seen += len(item)
            check_size("This schedule", seen // 16)  # Sixteen plain values are more than any entry needs.
            pending.extend((inner, depth + 1) for inner in (item.values() if isinstance(item, Mapping) else item))


def describe_form(form: Any) -> str:
    """The repr of what a dict form stands for, without building it."""
    if is_form(form):
        arguments = (f"{name}={describe_form(value)}" for name, value in form.get("init_args", {}).items())
        return f"{form['class_path'].rpartition('.')[2].lstrip('_')}({', '.join(arguments)})"
    return f"[{', '.join(map(describe_form, form))}]" if isinstance(form, list) else repr(shown(form))


def is_form(item: object) -> bool:
    return isinstance(item, Mapping) and "class_path" in item


def is_hydra_node(item: object) -> bool:
    return isinstance(item, Mapping) and "_target_" in item


def _from_hydra(item: Any) -> Any:
    if is_hydra_node(item):
        if item.get("_partial_"):
            raise ValueError(f"{item['_target_']} is a _partial_ node: pass it through hydra.utils.instantiate first.")
        arguments = {name: _from_hydra(inner) for name, inner in item.items() if not name.startswith("_")}
        return {"class_path": item["_target_"], "init_args": arguments}
    return list(map(_from_hydra, item)) if isinstance(item, Sequence) and not isinstance(item, str | bytes) else item


def _build(item: Any, root: type[Value]) -> Any:
    if isinstance(item, list | tuple):
        return [_build(inner, root) for inner in item]
    if not is_form(item):
        return item
    arguments = item.get("init_args") or {}
    if item.keys() - {"class_path", "init_args"} or not isinstance(arguments, Mapping):
        raise ValueError(f"{brief(item)} is not a dict form: give 'class_path' and a dict of 'init_args'.")
    cls = _find_class(item["class_path"], root)
    family = next(base for base in reversed(cls.__mro__) if issubclass(base, Value) and base is not Value)
    return cls(**{name: _build(inner, family) for name, inner in arguments.items()})


def subclasses(root: type[T]) -> list[type[T]]:
    classes = [root]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return classes


def _find_class(path: object, root: type[Value]) -> type[Value]:
    classes = subclasses(root)
    # Of equal paths the latest wins, as after running a notebook cell twice. A short name prefers ours.
    known = {cls.__name__: cls for cls in sorted(classes, key=_is_ours)}
    short_names = [name for name in known if not name.startswith("_")]
    known |= {spelling(cls): cls for cls in classes for spelling in (path_of, _class_path)}
    if not isinstance(path, str) or path not in known:
        raise UnknownClassError(
            f"{brief(path)} is not a {root.__name__} class defined in this process."
            f"{suggestion(str(path).rpartition('.')[2], short_names)} Import your own classes first."
        )
    return known[path]


def _class_path(cls: type) -> str:
    """Our own classes are saved without their module, which leaves us free to move them."""
    return f"lightning_lr.{cls.__name__}" if _is_ours(cls) else path_of(cls)


def _values_in(item: object) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, list | tuple):
        for inner in item:
            yield from _values_in(inner)


def plain(item: Any) -> Any:
    if isinstance(item, Value):
        return item.to_dict()
    if item is None or type(item) in (bool, int, float, str):
        return item
    if isinstance(item, numbers.Real):
        return int(item) if isinstance(item, numbers.Integral) else float(item)
    if isinstance(item, Mapping):
        return {plain(key): plain(inner) for key, inner in item.items()}
    if isinstance(item, Sequence) and not isinstance(item, str | bytes):
        return [plain(inner) for inner in item]
    return plain(item.tolist()) if hasattr(item, "tolist") else name_of(item)


def _source(item: Any) -> str:
    if isinstance(item, list | tuple):
        return f"[{', '.join(map(_source, item))}]"
    return repr(item) if isinstance(item, Value) else repr(shown(plain(item)))


def shown(item: Any) -> Any:
    """Return plain values as they may be printed or logged, without the secrets of any URL."""
    if isinstance(item, dict):
        return {key: shown(inner) for key, inner in item.items()}
    if isinstance(item, list):
        return [shown(inner) for inner in item]
    return hide_in_path(item) if isinstance(item, str | os.PathLike) else item
