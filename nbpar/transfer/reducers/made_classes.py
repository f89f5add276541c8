"""These reducers send a class as a call that gives it, or as the name that a module has for it.

A metaclass with a reducer in `copyreg` says for itself how its classes are made. Such a class may be
an attribute of a module in the notebook only, if a call there put it in the module.
"""

import contextlib
import copyreg
import importlib
import operator
import sys
from types import ModuleType
from typing import Any

from nbpar.transfer.code import class_ids
from nbpar.transfer.objects.type_checks import HEAP_TYPE
from . import definitions
from .base import Unsendable


def has_own_reducer(kind: type) -> bool:
    """Return whether a class's metaclass has a reducer in `copyreg` that makes the class again."""
    meta = type(kind)
    if meta not in copyreg.dispatch_table or not meta.__flags__ & HEAP_TYPE:
        return False
    try:
        reduction = copyreg.dispatch_table[meta](kind)
    except Exception:  # A library may register a reducer only to forbid pickling.
        return False
    return isinstance(reduction, tuple) and not any(part is not None for part in reduction[2:])


def _make_by_reducer(name: str, module: str, qualname: str, call: tuple[Any, Any]) -> Any:
    """Return a class that its module has by itself, or else make it as its reducer says."""
    if (kind := class_ids.class_with_id(name)) is not None:
        return kind
    with contextlib.suppress(ImportError, AttributeError):
        if module != "__main__":
            kind = _imported(module, qualname)
    if kind is None or class_ids.has_arrived(kind):
        return make_by_call(name, *call)
    return kind


def with_added_classes(module: ModuleType) -> Any:
    """Reduce a module that holds classes with a reducer of their own, or return None.

    A library may add those at run time, and code then reads them as attributes of the module.
    """
    name = getattr(module, "__name__", None)
    metas = [meta for meta in list(copyreg.dispatch_table) if issubclass(meta, type)]
    if not any(meta.__module__ == name != "__main__" for meta in metas):
        return None
    members = {n: v for n, v in vars(module).items() if type(v) in metas and has_own_reducer(v)}
    return importlib.import_module, (name,), members


def by_any_name(kind: type) -> Any:
    """Reduce a class that is written in C and misstates its module. A copy would have no code."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and module.__name__ != "__main__":
            for name, value in list(vars(module).items()):
                if value is kind:
                    return _imported, (module.__name__, name)
    raise Unsendable(
        "is a class that is written in C, and no module has it", "Look it up inside the function."
    )


def _imported(module: str, qualname: str) -> Any:
    return operator.attrgetter(qualname)(importlib.import_module(module))


def make_by_call(name: str, make: Any, args: tuple[Any, ...]) -> Any:
    known = class_ids.class_with_id(name)
    return definitions.register(name, make(*args)) if known is None else known


def by_own_reducer(kind: type, name: str) -> Any:
    call = copyreg.dispatch_table[type(kind)](kind)[:2]
    return _make_by_reducer, (name, kind.__module__, kind.__qualname__, call)
