"""An object's state, to be given to another: the notebook's copy of an item, or its later self."""

from __future__ import annotations

import collections
import contextlib
from typing import Any

from . import objects

#: An object, with its new members and attributes or, for an array, tensor or frame, a copy with
#: the new values. A plain tuple, so that `twins.detach` looks into it.
Patch = tuple[Any, list[Any], dict[str, Any], Any]


def describe(obj: Any) -> Patch | None:
    """None if the change cannot be repeated on another object."""
    if objects.nature(type(obj)) != objects.OPAQUE:
        return obj, objects.contents(obj), objects.attributes(obj), None
    if type(obj) in objects.loaded("numpy", "ndarray") and not obj.dtype.hasobject:
        return obj, [], {}, obj.copy()
    if objects.is_a(obj, "pandas", "DataFrame Series"):
        return obj, [], {}, obj.copy()
    if objects.is_a(obj, "torch", "Tensor") and obj.is_leaf and not obj.is_sparse:
        named = {"requires_grad": obj.requires_grad, "grad": obj.grad}
        return obj, [], named, obj.detach().clone()
    return None


def fits(patch: Patch) -> bool:
    target, _, _, values = patch
    if values is None or objects.is_a(target, "pandas", "DataFrame Series"):
        return True
    return bool((target.shape, target.dtype) == (values.shape, values.dtype))


def is_read_only(patch: Patch) -> bool:
    target = patch[0]
    if objects.is_a(target, "torch", "Tensor"):
        return bool(target.is_inference() or 0 in target.stride())
    return objects.is_a(target, "numpy", "ndarray") and not target.flags.writeable


def apply(patch: Patch) -> None:
    target, members, named, values = patch
    if values is None:
        _refill(target, members)
        for name in objects.attributes(target).keys() - named.keys():
            with contextlib.suppress(AttributeError):
                object.__delattr__(target, name)
    elif objects.is_a(target, "pandas", "DataFrame Series"):
        target._update_inplace(values)
    else:
        (target.data if named else target)[...] = values
    for name, value in named.items():
        object.__setattr__(target, name, value)


def _refill(target: Any, members: list[Any]) -> None:
    """Through the base class, whose methods a subclass may have given other meanings."""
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
