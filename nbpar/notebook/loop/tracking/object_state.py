"""This module captures an object's state, and later gives the object that state again.

That both undoes a loop, and repeats on the kernel's item what a worker did to its copy.
"""

import collections
import contextlib
from typing import Any

from nbpar.adapters import pandas_internals
from . import objects
from .digests import alike
from .snapshot import same

#: A patch is an object, its members, its attributes, and a copy if it is an array, tensor or frame.
#: It is a plain tuple so that `object_refs.with_refs` looks into it.
Patch = tuple[Any, list[Any], dict[str, Any], Any]


def is_table(obj: Any) -> bool:
    return objects.is_one_of(obj, "pandas", "DataFrame Series")


def capture(obj: Any) -> Patch | None:
    """Return the object's state, or None if there is no way to restore it."""
    if objects.nature(type(obj)) != objects.OPAQUE:
        return obj, objects.contents(obj), objects.attributes(obj), None
    if is_table(obj) or (
        type(obj) in objects.loaded("numpy", "ndarray") and not obj.dtype.hasobject
    ):
        return obj, [], {}, obj.copy()
    if objects.is_one_of(obj, "torch", "Tensor") and obj.is_leaf and not obj.is_sparse:
        named = {"requires_grad": obj.requires_grad, "grad": obj.grad}
        return obj, [], named, obj.detach().clone()
    return None


def fits(patch: Patch) -> bool:
    """Return whether the object has the shape and dtype that the patch needs."""
    target, _, _, values = patch
    if values is None or is_table(target):
        return True
    return bool((target.shape, target.dtype) == (values.shape, values.dtype))


def is_current(patch: Patch) -> bool:
    """Return whether the object is in the patch's state."""
    target, members, named, values = patch
    if values is not None:
        return alike(values, target.detach() if named else target)
    now = objects.attributes(target)
    old, new = (*members, *named, *named.values()), (*objects.contents(target), *now, *now.values())
    return same(old, new)


def is_read_only(patch: Patch) -> bool:
    target = patch[0]
    if objects.is_one_of(target, "torch", "Tensor"):
        return bool(target.is_inference() or 0 in target.stride())
    return objects.is_one_of(target, "numpy", "ndarray") and not target.flags.writeable


def apply(patch: Patch) -> None:
    target, members, named, values = patch
    if values is None:
        _refill(target, members)
        for name in objects.attributes(target).keys() - named.keys():
            with contextlib.suppress(AttributeError):
                object.__delattr__(target, name)
    elif is_table(target):
        pandas_internals.overwrite(target, values)
    else:
        (target.data if named else target)[...] = values
    for name, value in named.items():
        object.__setattr__(target, name, value)


def _refill(target: Any, members: list[Any]) -> None:
    """Replace a container's members through its base class, since a subclass may override that."""
    half = len(members) // 2
    kinds: tuple[Any, ...] = collections.OrderedDict, dict, list, collections.deque, set
    base = next((kind for kind in kinds if isinstance(target, kind)), None)
    if base is None:
        return
    base.clear(target)
    if issubclass(base, dict):
        for key, value in zip(members[:half], members[half:], strict=True):
            base.__setitem__(target, key, value)
    else:
        (base.update if base is set else base.extend)(target, members)
