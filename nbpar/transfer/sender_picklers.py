"""The picklers that send a notebook's definitions, globals and items."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from .code import class_ids, definitions
from .code.code_names import names_in
from .code.variables import ATOMS, NOTEBOOK, Variable
from .pickler import Pickler
from .reducers import process_objects

if TYPE_CHECKING:
    from .sender import Sender


def _is_slight(value: Any) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict) and len(value) <= 100:
        parts = (*value, *value.values()) if isinstance(value, dict) else value
        return all(type(part) in ATOMS for part in parts)
    return type(value) in ATOMS and sys.getsizeof(value) < 4096


class _SenderPickler(Pickler):
    departs = True

    def __init__(self, sender: Sender, sink: Any) -> None:
        super().__init__(sink, sender.tokens)
        self.sender, self.remote = sender, sender.remote
        #: The code of classes that came from this process's starter.
        self._inherited: set[int] = set()

    def dump(self, obj: Any) -> None:
        process_objects.depart(self.handles, functools.partial(super().dump, obj))

    def choose(self, kind: type) -> Any:
        reducer = process_objects.reducer_for(kind, sockets=self.sender.sockets)
        return (lambda _, obj: reducer(obj)) if reducer else super().choose(kind)

    def globals_of(self, code: CodeType, scope: dict[str, Any]) -> tuple[Any, list[Variable]]:
        sender, names = self.sender, names_in(code)
        sender.files.add(code.co_filename)
        sender.modules.add_names(names.mentioned, direct=scope is sender.namespace)
        if scope is not sender.namespace:
            return super().globals_of(code, scope)
        sender.read_by_functions.update(names.reads)
        variables = sender.variables(names.reads, names.quoted)
        if id(code) in self._inherited:
            # Whoever reads this letter almost surely has the class. Its data would go with each.
            variables = [
                v for v in variables if definitions.is_code(v.value) or _is_slight(v.value)
            ]
            self._note_inherited(v.value for v in variables)
        return NOTEBOOK, variables

    def _note_inherited(self, members: Iterable[Any]) -> None:
        for member in members:
            if isinstance(member, (staticmethod, classmethod, property)):
                member = member.fget if isinstance(member, property) else member.__func__
            if isinstance(member, (FunctionType, definitions.CACHE)):
                self._inherited.add(id(getattr(inspect.unwrap(member), "__code__", None)))

    def met_importable(self, obj: Any) -> None:
        self.sender.modules.add_importable(obj)

    def reduce_module(self, module: ModuleType) -> Any:
        self.sender.modules.add_module(module)
        return super().reduce_module(module)


class Tail:
    """Pickled last, when the rest has shown what else is in reach."""


class DefiningPickler(_SenderPickler):
    """Sends definitions and globals in full."""

    def define_class(self, kind: type) -> Any:
        self.defined.append(kind)
        if self.sender.letter and class_ids.is_copy(kind):
            self._note_inherited(vars(kind).values())
        return definitions.reduce_class(kind, fresh=True)

    def choose(self, kind: type) -> Any:
        return DefiningPickler._reduce_tail if kind is Tail else super().choose(kind)

    def _reduce_tail(self, _: Tail) -> Any:
        sender = self.sender
        # Under its own name too, so that stock pickle (torch.save) can find it in the worker.
        names = [getattr(obj, "__name__", "") for obj in self.defined]
        named = [
            n for n, obj in zip(names, self.defined, strict=True) if sender.namespace.get(n) is obj
        ]
        more: list[Any] = [v for v in sender.variables(named) if v.key not in self.bound]
        more += sender.modules.pending()
        if more:
            return _last, (more, Tail())
        return _last, ((list(self.defined), list(self.generators), sender.sources()),)


def _last(*values: Any) -> Any:
    return values[-1]


class ItemPickler(_SenderPickler):
    """Hoists classes and globals into definitions, which each worker then receives once."""

    def define_class(self, kind: type) -> Any:
        self.sender.define(kind)
        return self.token(kind)

    def globals_of(self, code: CodeType, scope: dict[str, Any]) -> tuple[Any, list[Variable]]:
        home, variables = super().globals_of(code, scope)
        if home is not NOTEBOOK:
            return home, variables
        if variables:
            self.sender.define(variables)
        return home, []
