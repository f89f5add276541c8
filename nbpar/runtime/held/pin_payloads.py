"""This module writes and opens the payload of a pinned object.

The payload has the object's data, and its functions with their own copies of the globals that they
read. The notebook's classes stay outside it, so that `isinstance` works on the pinned object in every
run. So do random generators, which each run must be able to seed.
"""

import copy
import io
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.code.variables import Variable, by_token
from nbpar.transfer.extras import with_ordered_sets
from nbpar.transfer.held.plain import LARGE, container_ids
from nbpar.transfer.packing import dump_or_explain, pack_plain, payload_of, warn_of
from nbpar.transfer.payload import Endpoint, MappedSegment, Payload, Unpacker
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.reducers import rng


class PinPickler(Pickler):
    """This writes one payload, and lists in ``references`` what it has left outside."""

    def __init__(self, references: Sequence[Any] = (), *, remote: bool = False) -> None:
        super().__init__(io.BytesIO(), {id(obj): at for at, obj in enumerate(references)})
        self.references, self.remote = list(references), remote
        self.names: set[str] = set()
        self.files: set[str] = set()
        self.is_plain = self.has_shared_memory = False

    def write(self, obj: Any, label: str) -> Payload:
        # The list of definitions is full by the time that it is reached.
        both = Variable(label, sent := with_ordered_sets(obj)), self.defined
        if sent is obj and (payload := pack_plain((obj, []), f"`{label}`")):
            is_large = payload.nbytes >= LARGE
            self.is_plain = is_large and container_ids(obj, payload.nbytes) is not None
            return payload
        dump_or_explain(self, both, label, "to the workers")
        warn_of(self, label, set())
        payload, regions = payload_of(self, None, f"`{label}`")
        self.has_shared_memory = payload.nbytes < self.sink.tell() + sum(r.size for r in regions)
        return payload

    def _refer_to(self, obj: Any, sent: Any) -> Any:
        if id(obj) not in self.tokens:
            self.tokens[id(obj)] = len(self.references)
            self.references.append(sent)
        return by_token, (self.tokens[id(obj)],)

    def choose(self, kind: type) -> Any:
        if kind is object:
            return lambda pickler, obj: pickler._refer_to(obj, obj)
        return PinPickler._reduce_generator if rng.is_generator(kind) else super().choose(kind)

    def _reduce_generator(self, generator: Any) -> Any:
        usual = rng.reduce_generator(self, generator)
        return (
            self._refer_to(generator, copy.deepcopy(generator))
            if usual is NotImplemented
            else usual
        )

    def reduce_class(self, kind: type) -> Any:
        if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
            return self._refer_to(kind, kind)
        return super().reduce_class(kind)

    def reduce_module(self, module: ModuleType) -> Any:
        return self._refer_to(module, module)

    def met_importable(self, obj: Any) -> None:
        # The sender must see the user's modules, to keep them up to date in the workers.
        if not str(obj.__module__).startswith("nbpar."):
            self.notes.setdefault("imported", {})[id(obj)] = obj

    def imported(self) -> list[Any]:
        """Return the functions and classes that the payload has by name."""
        return list(self.notes.get("imported", {}).values())

    def globals_of(self, code: CodeType, scope: dict[str, Any]) -> tuple[Any, list[Variable]]:
        self.names |= names_in(code).mentioned
        self.files.add(code.co_filename)
        return super().globals_of(code, scope)


class PinReader(Endpoint):
    """This opens one payload, and notes its functions and the globals that they have."""

    from_starter = True

    def __init__(self, references: Sequence[Any]) -> None:
        super().__init__({})
        self.known = list(references)
        self.functions: list[FunctionType] = []
        #: Each is a namespace or None, a name in it, and the value as it arrived.
        self.variables: list[tuple[Any, str, Any]] = []

    def bind(self, home: Any, name: str, label: str, watched: bool, value: Any) -> None:
        super().bind(home, name, label, watched, value)
        self.variables.append((home, name, value))

    def read(self, payload: Payload) -> tuple[Any, list[MappedSegment]]:
        unpacker = Unpacker(payload, self)
        value, defined = unpacker.load()
        self.functions = [each for each in defined if type(each) is FunctionType]
        return value, unpacker.mapped()
