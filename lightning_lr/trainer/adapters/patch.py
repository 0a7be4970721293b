"""The one way in which we change how another library's object, or a user's, behaves."""

import copyreg
from typing import Any

_ABSENT = object()
_REDUCE = "__reduce_ex__"


class Patch:
    """Gives one object other methods, properties or values until `undo`, or for a `with` block.

    A copy or a pickle of the object is free of all its patches. Those of one name must be undone in reverse order.
    """

    def __init__(self, owner: object, /, **replacements: Any) -> None:
        properties = {name: each for name, each in replacements.items() if isinstance(each, property)}
        attributes = {name: each for name, each in replacements.items() if name not in properties}
        self._owner = owner
        self._earlier = {name: vars(owner).get(name, _ABSENT) for name in attributes}
        self._earlier_class = type(owner) if properties else None
        vars(owner).setdefault(_REDUCE, _Patches(owner)).append(self)
        vars(owner).update(attributes)
        if properties:  # Python looks for a property only in the class.
            owner.__class__ = type(type(owner).__name__, (type(owner),), properties)

    def undo(self) -> None:
        """Give the object back what it had. Later calls do nothing."""
        patches = vars(self._owner).get(_REDUCE, [])
        if self in patches:
            self.remove_from(self._owner)
            patches.remove(self)
            if not patches:
                del vars(self._owner)[_REDUCE]

    def remove_from(self, target: object) -> None:
        """Take the replacements off the object, or off a shallow copy of it."""
        for name, earlier in self._earlier.items():
            if earlier is _ABSENT:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = earlier
        if self._earlier_class is not None:
            target.__class__ = self._earlier_class

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.undo()


class _Patches(list[Patch]):
    """The patches of one object. It serves as the object's `__reduce_ex__`, which `pickle` and `copy` call."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __call__(self, protocol: int) -> Any:
        unpatched = object.__new__(type(self._owner))
        vars(unpatched).update(vars(self._owner))
        del vars(unpatched)[_REDUCE]
        for patch in reversed(self):
            patch.remove_from(unpatched)
        reduced: Any = unpatched.__reduce_ex__(protocol)
        build, *rest = reduced
        # For its usual builder, pickle insists on the class that the object has now.
        return (object.__new__ if build is vars(copyreg)["__newobj__"] else build), *rest


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def silence(owner: object, *methods: str) -> Patch:
    """Make some methods of an object do nothing."""
    return Patch(owner, **dict.fromkeys(methods, do_nothing))
