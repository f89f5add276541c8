"""This module is the part of the pickler that the reducers are written against."""

import importlib
import pickle
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FrameType, MappingProxyType, ModuleType
from typing import Any, Protocol

from nbpar import system
from nbpar.adapters.cloudpickle_internals import is_importable
from nbpar.system.address import address_of
from nbpar.transfer.code.code_names import names_in, users_file
from nbpar.transfer.code.variables import Variable, by_token
from nbpar.transfer.memory import shared_heap
from nbpar.transfer.memory.views import FOREIGN, SMALL, View

#: A reducer takes a pickler and an object, and returns what `reducer_override` would.
Reducer = Callable[[Any, Any], Any]


class Unsendable(Exception):
    """A reducer cannot send an object whole. The arguments are the reason and the remedy."""


class Sink(Protocol):
    """This is the file that a pickler writes to."""

    def write(self, data: Any, /) -> object: ...
    def tell(self) -> int: ...


class Discard:
    """This is a sink that only counts the bytes."""

    def __init__(self) -> None:
        self.size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes

    def tell(self) -> int:
        return self.size


def library_with_globals(scope: dict[str, Any]) -> ModuleType | None:
    """Return the importable library module whose namespace this is, if there is one."""
    name = scope.get("__name__")
    if name == "__main__" or type(name) is not str or scope.get("__spec__") is None:
        return None
    module = sys.modules.get(name)
    if module is None or getattr(module, "__dict__", None) is not scope or users_file(module):
        return None
    return module if is_importable(module) else None


class _GlobalsOf:
    """This arrives as the namespace of the receiver's own import of a library's module.

    A function that a library made at run time then shares that library's locks and settings.
    """

    def __init__(self, module: ModuleType) -> None:
        self._name = module.__name__

    def __reduce__(self) -> Any:
        return _globals_of, (self._name,)


def _globals_of(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(name))


class BasePickler(pickle.Pickler):
    """This pickler collects what travels beside the pickle: views, handles and definitions."""

    #: This says whether the shared objects of `multiprocessing` can be sent.
    sends_process_objects = False
    #: This says whether the receiver is on another host.
    remote = False
    #: By frame, these are the variables to send with an exception's traceback.
    frame_variables: Mapping[FrameType, Any] = MappingProxyType({})

    def __init__(self, sink: Sink, tokens: dict[int, int] | None = None) -> None:
        super().__init__(sink, 5, buffer_callback=self._add_buffer)
        self.sink = sink
        #: This says whether the pickle will be opened. Otherwise no data is worth copying for it.
        self.sends = not isinstance(sink, Discard)
        self.views: list[View] = []
        #: For each out-of-band buffer, this holds the number of its view and then its size.
        self.buffers: list[int] = []
        self.handles: list[system.Handle] = []
        #: These are the tokens of the definitions that both sides have, by the definition's id.
        self.tokens = {} if tokens is None else tokens
        #: These are the definitions that this pickle holds in full.
        self.defined: list[Any] = []
        #: These objects must stay alive until the payload has arrived.
        self.keep: list[object] = []
        #: Reducers keep here what several objects share, such as the stand-in for a closure cell.
        self.notes: dict[object, Any] = {}
        #: By id, these are the definitions whose recipes are being pickled, and which the receiver
        #: does not have yet. Each has the variables that must wait for it.
        self.unfinished: dict[int, list[Variable]] = {}
        #: These are the ids of the values that this pickler is only trying out.
        self.on_trial: set[int] = set()
        #: This is the label of the variable that is being pickled.
        self.label = ""
        self.generators: list[tuple[str, Any]] = []
        self.cautions: dict[tuple[str, str], None] = {}
        #: The next out-of-band buffers belong to this object, whose first view has this number.
        self.buffer_owner: tuple[object, int] | None = None

    def dump(self, obj: Any) -> None:
        try:
            super().dump(obj)
        finally:
            # The buffer callback makes a cycle, which would hold the data until a collection.
            pickle.Pickler.__init__(self, Discard(), 5)

    def can_pickle(self, value: object) -> bool:
        raise NotImplementedError

    def can_copy(self, value: object) -> bool:
        """Return whether a value pickles, leaving aside the classes and user's functions in it."""
        raise NotImplementedError

    def add_view(self, view: View) -> int:
        view.label, view.remote = self.label, self.remote
        self.views.append(view)
        return len(self.views) - 1

    def caution(self, text: str) -> None:
        """Record a warning about the array or tensor that is being pickled."""
        self.cautions[self.label, text] = None

    def token(self, obj: object) -> Any:
        """Return the reduction of a definition that the receiver already has, or else None."""
        token = self.tokens.get(id(obj))
        return None if token is None else (by_token, (token,))

    def by_name(self, obj: Any) -> bool:
        """Return whether an object can be imported by its name, and note it if so."""
        module = sys.modules.get(getattr(obj, "__module__", "__main__"))
        found: Any = module
        for part in getattr(obj, "__qualname__", getattr(obj, "__name__", "?")).split("."):
            found = getattr(found, part, None)
        if module is None or module.__name__ == "__main__" or found is not obj:
            return False
        self.met_importable(obj)
        return True

    def globals_of(self, code: CodeType, scope: dict[str, Any]) -> tuple[Any, list[Variable]]:
        """Return the stand-in for a function's globals, and the variables to put in it."""
        if module := library_with_globals(scope):
            return _GlobalsOf(module), []
        special = {k: scope[k] for k in ("__name__", "__package__", "__file__") if k in scope}
        home = self.notes.setdefault(("globals", id(scope)), special)
        users = scope.get("__name__") == "__main__"
        return home, [
            Variable(name if users else self.label, scope[name], home, name, watched=False)
            for name in names_in(code).reads
            if name in scope and name != "__builtins__"
        ]

    def met_importable(self, obj: Any) -> None:
        """Note that a function or class is sent by its name."""

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Take a buffer from a library such as Arrow. Return True to leave it in the pickle."""
        raw = buffer.raw()
        address, size = address_of(raw), raw.nbytes
        if size <= SMALL and not (size and shared_heap.holds(address)):
            return True
        owner, first = self.buffer_owner or (raw.obj, len(self.views))
        view = View(FOREIGN, raw, owner, address, size, address, size, (), ())
        view.tag = len(self.views) - first
        self.buffers += self.add_view(view), size
        return False
