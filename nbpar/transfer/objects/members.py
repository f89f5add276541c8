"""These functions list what an object holds, without running any of the object's own code.

Everything that walks a graph of objects takes its steps with them.
"""

import contextlib
from collections.abc import Iterable
from types import FunctionType, MemberDescriptorType
from typing import Any


def slots_of(kind: type) -> dict[str, Any]:
    """Return the descriptors of the slots that a class and its bases declare, by name."""
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def attributes_of(obj: object, slots: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return an object's ``__dict__`` and its filled slots. Pass ``slots`` if they are known."""
    found: dict[str, Any] = {}
    if type(obj).__dictoffset__:
        with contextlib.suppress(AttributeError):  # Some C types do not show their dict.
            found.update(object.__getattribute__(obj, "__dict__"))
    for name, slot in (slots_of(type(obj)) if slots is None else slots).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(obj)
    return found


def entries_of(obj: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values of a dict, or the indices and items of a list or tuple."""
    if issubclass(type(obj), dict):
        return list(dict.items(obj))
    return enumerate(obj) if issubclass(type(obj), (list, tuple)) else ()


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the values in a function's closure by name, without the cells that are empty."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found
