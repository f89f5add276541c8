"""These are the sender's two picklers, one for definitions and one for items."""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

from .code import class_ids
from .code.code_names import names_in
from .code.modules import ReachedModules
from .code.variables import NOTEBOOK, Variable, is_small_constant
from .extras import Extras
from .hashing.string_hash import own_hash
from .held.offers import OFFERS, PinOffer
from .held.selection import HeldSelection
from .identity.outgoing import CapturedObjects, Numbering
from .objects.numbering import ObjectTable
from .objects.type_checks import CachedFunction, is_code
from .pickler import Pickler
from .reducers import definitions, lazy_rng, process_objects


class SenderView(Protocol):
    """This is the part of a `Sender` that its picklers use. That class explains each member."""

    namespace: dict[str, Any]
    tokens: dict[int, int]
    captured: CapturedObjects
    extras: Extras
    modules: ReachedModules
    files: set[str]
    pins: dict[PinOffer, bool]
    read_by_functions: set[str]
    frozen: bool
    keeps_identity: bool
    remote: bool
    is_seeded_by_item: Callable[[Any], bool] | None
    sockets: bool
    standalone: bool
    held: HeldSelection | None

    def variables(self, reads: Iterable[str]) -> list[Variable]: ...
    def pending(self) -> list[Any]: ...
    def sources(self) -> dict[str, list[str]]: ...
    def define(self, obj: Any, /) -> None: ...


class _SenderPickler(Pickler):
    sends_process_objects = True

    def __init__(self, sender: SenderView, sink: Any) -> None:
        super().__init__(sink, sender.tokens)
        self.sender, self.remote = sender, sender.remote
        #: These are the ids of the code in classes that came from this process's starter.
        self._inherited: set[int] = set()
        self.numbering = Numbering(sender.captured, frozen=sender.frozen)

    def dump(self, obj: Any) -> None:
        process_objects.dump_as_if_spawning(self.handles, functools.partial(super().dump, obj))

    def choose(self, kind: type) -> Any:
        usual = self.choose_unpinned(kind)
        if not self.sender.extras.pinned:
            return usual
        if not any(type(pin.target()) is kind for pin in OFFERS.live_pins()):
            return usual
        return lambda pickler, obj: pickler._reduce_pinned(obj) or usual(pickler, obj)

    def _reduce_pinned(self, obj: Any) -> Any:
        sender, pin = self.sender, OFFERS.pins.get(id(obj))
        # A loop's workers need their own copy-on-write view of shared memory in each run.
        if pin is None or (pin.has_shared_memory and not sender.keeps_identity):
            return None
        self.keep.append((pin, obj))
        sender.pins.setdefault(pin, False)
        sender.files |= pin.files
        sender.modules.add_names(pin.names, direct=True)
        return pin.reference()

    def choose_unpinned(self, kind: type) -> Any:
        """Return the reducer for the objects of a type that are not pinned."""
        reducer = process_objects.reducer_for(kind, sockets=self.sender.sockets)
        if reducer:
            return lambda _, obj: reducer(obj)
        usual, extras = super().choose(kind), self.sender.extras
        if kind is CodeType:
            return lambda pickler, code: usual(pickler, extras.note_code(code))
        if kind is BuiltinMethodType:
            return lambda pickler, f: own_hash().__reduce__() if f is hash else usual(pickler, f)
        return self.numbering.wrap(usual, kind) if self.sender.keeps_identity else usual

    def globals_of(self, code: CodeType, scope: dict[str, Any]) -> tuple[Any, list[Variable]]:
        sender, names = self.sender, names_in(code)
        sender.files.add(code.co_filename)
        sender.modules.add_names(names.mentioned, direct=scope is sender.namespace)
        if scope is not sender.namespace:
            return super().globals_of(code, scope)
        sender.read_by_functions.update(names.reads)
        variables = sender.variables(names.reads)
        if id(code) in self._inherited:
            # The reader almost surely has this class, so do not send its data with every message.
            variables = [v for v in variables if is_code(v.value) or is_small_constant(v.value)]
            self._note_inherited(v.value for v in variables)
        return NOTEBOOK, variables

    def _note_inherited(self, members: Iterable[Any]) -> None:
        for member in members:
            if isinstance(member, (staticmethod, classmethod, property)):
                member = member.fget if isinstance(member, property) else member.__func__
            if isinstance(member, (FunctionType, CachedFunction)):
                self._inherited.add(id(getattr(inspect.unwrap(member), "__code__", None)))

    def met_importable(self, obj: Any) -> None:
        self.sender.modules.add_importable(obj)

    def reduce_module(self, module: ModuleType) -> Any:
        self.sender.modules.add_module(module)
        return super().reduce_module(module)


class Tail:
    """This is a marker that is pickled last, when the rest has shown what else must be sent."""


class DefiningPickler(_SenderPickler):
    """This is the pickler for definitions, which sends functions, classes and globals in full."""

    table: ObjectTable | None = None

    def define_class(self, kind: type) -> Any:
        self.defined.append(kind)
        if self.sender.standalone and class_ids.is_copy(kind):
            self._note_inherited(vars(kind).values())
        return definitions.reduce_class(kind, fresh=True)

    def choose_unpinned(self, kind: type) -> Any:
        if self.sender.is_seeded_by_item and lazy_rng.can_wait(kind):
            return functools.partial(lazy_rng.reduce_generator, self.sender.is_seeded_by_item)
        if self.sender.is_seeded_by_item and kind is MethodType:
            return functools.partial(lazy_rng.reduce_method, super().choose_unpinned(kind))
        if kind is ObjectTable:
            return lambda pickler, table: pickler.numbering.reduce_table(table)
        if kind is Tail:
            return DefiningPickler._reduce_tail
        usual = super().choose_unpinned(kind)
        return self.sender.held.reducer_for(kind, usual) if self.sender.held else usual

    def _reduce_variable(self, variable: Variable) -> Any:
        self.numbering.note_value(variable.value)
        return super()._reduce_variable(variable)

    def value_of(self, variable: Variable) -> Any:
        value, held = self.sender.extras.prepared(variable), self.sender.held
        return held.stand_in(self, value) if held else value

    def _reduce_tail(self, _: Tail) -> Any:
        sender = self.sender
        # Bind each definition to its name too, so that stock pickle (torch.save) finds it there.
        pairs = [(getattr(obj, "__name__", ""), obj) for obj in self.defined]
        named = [name for name, obj in pairs if sender.namespace.get(name) is obj]
        more = [*sender.variables(named), *sender.pending()]
        more = [v for v in more if not (isinstance(v, Variable) and v.key in self.bound)]
        if more:
            return _last, (more, Tail())
        if sender.held:
            sender.held.require_separate(self)
        if self.numbering.objects:
            self.table = ObjectTable.register(self.numbering.objects)
        return _last, (self.table, (list(self.defined), list(self.generators), sender.sources()))


def _last(*values: Any) -> Any:
    return values[-1]


class ItemPickler(_SenderPickler):
    """This is the pickler for items, which moves their classes and globals into definitions."""

    def dump(self, obj: Any) -> None:
        super().dump((obj, self.numbering.objects))  # The list is full by the time it is reached.

    def holds_captured(self) -> bool:
        """Return whether the pickle has a copy of an object that the definitions have too."""
        return any(map(self.sender.captured.key_of, self.numbering.objects))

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
