"""This module finds the data in an object, and swaps it for shared data.

All the copies are made before anything is swapped, so a failure leaves the object as it was.
"""

import collections
import itertools
from types import SimpleNamespace
from typing import Any

from nbpar.errors import warn
from nbpar.transfer.code.code_names import is_users_module
from nbpar.transfer.costs import LONG
from nbpar.transfer.objects.lazy import LazyList
from nbpar.transfer.objects.members import attributes_of, entries_of
from nbpar.transfer.objects.type_checks import ATOMS, is_code, is_instance, is_torch_module
from . import numeric
from .dicts import SharedDict, pack_dict
from .lists import pack_list

DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)


def is_torch_dataset(value: object) -> bool:
    return is_instance(value, "torch.utils.data", "Dataset")


def _is_searched(value: object) -> bool:
    """Return whether to look inside a value. Other libraries may rely on owning their arrays."""
    if isinstance(value, (list, tuple, dict, SimpleNamespace)):
        return True
    if is_code(value) or isinstance(value, (LazyList, SharedDict)):
        return False
    own = is_users_module(type(value).__module__)
    return own or is_torch_module(value) or is_torch_dataset(value)


def _is_packed(value: Any) -> bool:
    """Return whether a container in an object is packed. A shorter one is searched for arrays."""
    if type(value) not in (list, tuple, *DICTS) or len(value) < LONG:
        return False
    first = next(iter(value.values() if isinstance(value, dict) else value))
    in_torch = is_instance(first, "torch.nn", "Module", "Parameter")
    return not (in_torch or is_torch_dataset(first))


class _DataSearch:
    def __init__(self) -> None:
        self.numeric: list[tuple[Any, str]] = []
        self.long: list[tuple[Any, str]] = []
        self.holders: list[Any] = []
        #: This says whether there is a tensor on a GPU, which cannot be shared.
        self.on_gpu = False
        #: This says whether any of the data was shared already.
        self.found_shared = False

    def run(self, root: Any, label: str) -> None:
        seen, pending = {id(root): root}, [(root, label, False)]
        while pending:
            holder, label, in_module = pending.pop()
            self.holders.append(holder)
            found = [(v, f"{label}.{name}") for name, v in attributes_of(holder).items()]
            found += [(v, f"{label}[{k!r}]") for k, v in entries_of(holder) if type(v) not in ATOMS]
            if is_torch_module(holder):
                in_module = True
                # A scripted module does not have these among its attributes.
                own = itertools.chain(holder.parameters(False), holder.buffers(False))
                found += [(tensor, label) for tensor in own]
            for value, route in found:
                if type(value) in ATOMS or id(value) in seen:
                    continue
                seen[id(value)] = value
                if numeric.is_gpu_tensor(value):
                    self.on_gpu = True
                elif numeric.is_numeric(value):
                    if numeric.why_unshareable(value) is None:
                        if numeric.needs_no_move(value):
                            self.found_shared = True
                        else:
                            self.numeric.append((value, route))
                elif isinstance(value, (LazyList, SharedDict)):
                    self.found_shared = True
                elif _is_packed(value) and not in_module:
                    self.long.append((value, route))
                elif _is_searched(value):
                    pending.append((value, route, in_module))


def share_inside(root: Any, label: str) -> bool:
    """Share the data in an object in place, and return whether it has any data to share."""
    search = _DataSearch()
    search.run(root, label)
    swaps = {
        id(value): (pack_dict if isinstance(value, dict) else pack_list)(value, route)
        for value, route in search.long
    }
    if search.numeric:
        values, routes = map(list, zip(*search.numeric, strict=True))
        for value, copy in zip(values, numeric.shared_copies(values, routes), strict=True):
            swaps[id(value)] = numeric.replacement(value, copy)
    tuples = {id(holder) for holder in search.holders if isinstance(holder, tuple)}

    def swapped(value: Any) -> Any:
        if id(value) in tuples:
            tuples.remove(id(value))
            items = [swapped(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                swaps[id(value)] = tuple.__new__(type(value), items)
        return swaps.get(id(value), value)

    for holder in search.holders:
        for name, value in attributes_of(holder).items():
            if (new := swapped(value)) is value:
                continue
            # A frozen dataclass or a torch module would refuse setattr.
            if name in getattr(holder, "__dict__", ()):
                vars(holder)[name] = new
            else:
                object.__setattr__(holder, name, new)
        for key, value in [] if isinstance(holder, tuple) else entries_of(holder):
            if (new := swapped(value)) is not value:
                holder[key] = new
    if search.on_gpu:
        warn(
            f"The GPU tensors in `{label}` were not shared: each worker gets a copy of GPU memory, "
            "and its writes stay there. To share them, move them to the CPU first with .cpu()."
        )
    return bool(swaps) or search.found_shared or search.on_gpu


def has_attributes(obj: object) -> bool:
    return not is_code(obj) and (hasattr(obj, "__dict__") or bool(attributes_of(obj)))
