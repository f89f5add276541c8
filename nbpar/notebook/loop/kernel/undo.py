"""This module undoes a loop, for the few conflicts that show only after it has had effects."""

import contextlib
import types
from collections.abc import Iterable, MappingView
from typing import Any

from nbpar.notebook.loop.analysis.values import is_kernel_only, module_state
from nbpar.notebook.loop.tracking import object_state, objects
from nbpar.notebook.loop.tracking.snapshot import MISSING, same
from nbpar.transfer.code.code_names import users_file

#: This many bytes may be set aside, and an object counts for this many besides its members.
_BUDGET, _OBJECT = 64 << 20, 1024


class Undo:
    """This holds the ``names`` and some objects as they were before a loop, and restores them."""

    def __init__(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self._namespace = namespace
        self._bindings = {name: namespace.get(name, MISSING) for name in names}
        self._saved: dict[int, tuple[str, object_state.Patch]] = {}
        self._cells: list[tuple[types.CellType, Any]] = []
        self._scopes: list[tuple[Any, dict[str, Any]]] = []
        self._room = _BUDGET
        #: These cannot be put back: files, figures, and data beyond the budget.
        self.lasting: set[str] = set()

    def save(self, name: str, value: Any) -> None:
        if users_file(value):
            self._scopes.append((value, dict(vars(value))))
        roots = module_state(value) if users_file(value) else [value]
        for obj in objects.walk(roots, stop=_is_dense, passed=[id(self._namespace)]):
            if id(obj) in self._saved or _is_view(obj):
                continue
            if not objects.is_data(obj):
                self._save_definition(obj)
                continue
            members = len(obj) if type(obj) in (list, dict, set) else 0
            if (size := _OBJECT + 16 * members + objects.dense_bytes(obj)) > self._room:
                self.lasting.add(name)
                return
            self._room -= size
            if patch := None if is_kernel_only(obj) else object_state.capture(obj):
                self._saved[id(obj)] = name, patch
            else:
                self.lasting.add(name)

    def _save_definition(self, obj: Any) -> None:
        if isinstance(obj, (type, types.FunctionType)) and objects.is_users(obj):
            self._scopes.append((obj, dict(vars(obj))))
            for cell in () if isinstance(obj, type) else obj.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is empty.
                    self._cells.append((cell, cell.cell_contents))

    def restore(self) -> None:
        for name, patch in self._saved.values():
            if not object_state.fits(patch):
                self.lasting.add(name)
            elif not object_state.is_read_only(patch):
                object_state.apply(patch)
        for cell, value in reversed(self._cells):
            cell.cell_contents = value
        for holder, before in reversed(self._scopes):
            for name in {name for name in vars(holder) if name[:2] != "__"} - before.keys():
                delattr(holder, name)
            for name, value in before.items():
                if not same(value, vars(holder).get(name, MISSING)):
                    setattr(holder, name, value)
        for name, value in self._bindings.items():
            self._namespace[name] = value
            if value is MISSING:
                del self._namespace[name]


def _is_dense(obj: Any) -> bool:
    return object_state.is_table(obj) or objects.is_one_of(obj, "torch", "Tensor")


def _is_view(obj: Any) -> bool:
    """Return whether the object only looks at another, which is saved separately."""
    return isinstance(obj, (enumerate, zip, MappingView)) or type(obj).__name__.endswith("iterator")
