"""This module puts variables and objects back as they were, to undo a loop or an iteration."""

import contextlib
import types
from collections.abc import Container, Iterable, MappingView
from typing import Any

from nbpar.transfer.code.code_names import users_file
from . import object_state, objects
from .snapshot import MISSING, same
from .values import is_kernel_only, module_state

#: This many bytes may be set aside, and an object counts for this many besides its members.
_BUDGET, _OBJECT = 64 << 20, 1024

#: This gives, by id, the name through which an object was found, and the object's state.
States = dict[int, tuple[str, object_state.Patch]]


class Undo:
    """This holds the ``names`` and some objects as they are now, and restores them."""

    def __init__(
        self, namespace: dict[str, Any], names: Iterable[str], states: States | None = None
    ) -> None:
        self._namespace = namespace
        self._bindings = {name: namespace.get(name, MISSING) for name in names}
        self._saved = states or {}
        self._cells: list[tuple[types.CellType, Any]] = []
        self._scopes: list[tuple[Any, dict[str, Any]]] = []
        self._room = _BUDGET
        #: These cannot be put back: files, figures, and data beyond the budget.
        self.lasting_objects: list[tuple[str, Any]] = []

    @property
    def lasting(self) -> set[str]:
        return {name for name, _ in self.lasting_objects}

    def present_states(self) -> States:
        """Return the states that the saved objects are in now."""
        now = (
            (key, name, object_state.capture(old[0])) for key, (name, old) in self._saved.items()
        )
        return {key: (name, patch) for key, name, patch in now if patch}

    def save(self, name: str, value: Any, skip: Container[int] = ()) -> None:
        def stop(obj: Any) -> bool:
            return id(obj) in skip or _is_dense(obj)

        if users_file(value):
            self._scopes.append((value, dict(vars(value))))
        roots = module_state(value) if users_file(value) else [value]
        for obj in objects.walk(roots, stop=stop, passed=[id(self._namespace)]):
            if id(obj) in self._saved or id(obj) in skip or _is_view(obj):
                continue
            if not objects.is_data(obj):
                self._save_definition(obj)
                continue
            members = len(obj) if type(obj) in (list, dict, set) else 0
            if (size := _OBJECT + 16 * members + objects.dense_bytes(obj)) > self._room:
                self.lasting_objects.append((name, obj))
                return
            self._room -= size
            if patch := None if is_kernel_only(obj) else object_state.capture(obj):
                self._saved[id(obj)] = name, patch
            else:
                self.lasting_objects.append((name, obj))

    def _save_definition(self, obj: Any) -> None:
        if isinstance(obj, (type, types.FunctionType)) and objects.is_users(obj):
            self._scopes.append((obj, dict(vars(obj))))
            for cell in () if isinstance(obj, type) else obj.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is empty.
                    self._cells.append((cell, cell.cell_contents))

    def restore(self, only: Container[str | int] | None = None) -> None:
        """Put everything back, or ``only`` the variables and objects with these names and ids."""
        for key, (name, patch) in self._saved.items():
            if only is not None and key not in only:
                continue
            if not object_state.fits(patch):
                self.lasting_objects.append((name, patch[0]))
            elif not object_state.is_read_only(patch):
                object_state.apply(patch)
        for name, value in self._bindings.items():
            if only is None or name in only:
                self._namespace[name] = value
                if value is MISSING:
                    del self._namespace[name]
        if only is None:
            self._restore_definitions()

    def _restore_definitions(self) -> None:
        for cell, value in reversed(self._cells):
            cell.cell_contents = value
        for holder, before in reversed(self._scopes):
            for name in {name for name in vars(holder) if name[:2] != "__"} - before.keys():
                delattr(holder, name)
            for name, value in before.items():
                if not same(value, vars(holder).get(name, MISSING)):
                    setattr(holder, name, value)


def _is_dense(obj: Any) -> bool:
    return object_state.is_table(obj) or objects.is_one_of(obj, "torch", "Tensor")


def _is_view(obj: Any) -> bool:
    """Return whether the object only looks at another, which is saved separately."""
    return isinstance(obj, (enumerate, zip, MappingView)) or type(obj).__name__.endswith("iterator")
