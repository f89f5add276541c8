"""The sender is the kernel's end of one run's transfers. Each worker has a `Receiver`.

Functions and classes from cells cannot be imported, and sending them with every item would be slow
and would give each item a class of its own. So they cross once, in a *definition*: a payload that
also holds every global that their code reads. Each worker opens all the definitions in order, and
both ends number what they hold. From then on a function or class travels as its number, a *token*,
so a result that comes back cannot alter the original. An item that brings a new class or global
adds a definition.

The globals are found by reading the code and its strings (`extras`). A worker asks for a variable
whose name is computed at run time (`code.late_names`).
"""

import functools
import io
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, cast

from nbpar.adapters.ipython_internals import cell_lines
from nbpar.errors import TransferError
from . import gc_pause
from .code import late_names, own_variables
from .code.code_names import name_in
from .code.modules import ReachedModules
from .code.variables import NOTEBOOK, Variable
from .costs import CostCounter, VariableCost
from .explain import explain
from .extras import Extras
from .held.compiled import DigestSink
from .held.offers import OFFERS, PinOffer
from .held.selection import HeldSelection, PickleAgain
from .identity.outgoing import CapturedObjects
from .identity.returning import unchanged_objects
from .memory.segment_cache import SegmentCache
from .objects import numpy_nan
from .objects.numbering import ObjectTable
from .packing import dump_or_explain, pack_plain, payload_of, warn_of
from .payload import Endpoint, Payload, Placer, Unpacker
from .pickler import Pickler
from .placement import Placement
from .reducers.base import Discard
from .reducers.rng import RepeatedGenerators
from .sender_picklers import DefiningPickler, ItemPickler, Tail

#: An item's array is worth keeping a segment for from this size on.
_KEEP_ITEMS = 1 << 20


class Sender(Endpoint):
    """This is the kernel's end of a run, which pickles definitions and items, and opens results.

    With no ``segment_cache``, nothing is copied, and pickling only finds what the code can reach.
    ``limit`` bounds the bytes to share. A ``standalone`` sender writes one standalone message.
    """

    def __init__(
        self,
        namespace: dict[str, Any],
        segment_cache: SegmentCache | None,
        limit: int | None = None,
        *,
        standalone: bool = False,
    ) -> None:
        super().__init__(namespace)
        #: Every worker opens these, in order, before any later item.
        self.definitions: list[Payload] = []
        self.generators: list[tuple[str, Any]] = []
        self.modules = ReachedModules()
        self.extras = Extras(namespace)
        self.files: set[str] = set()
        #: The worker defines the `provided` names itself, and may not need the `optional` ones.
        self.provided: set[str] = set()
        self.optional: set[str] = set()
        #: This says why each optional variable that was left out could not be sent.
        self.refused: dict[str, TransferError] = {}
        #: If the items cannot change during the run, they need not be compared again.
        self.frozen = False
        #: This says of a generator in the definitions whether workers reseed it for each item.
        self.is_seeded_by_item: Callable[[Any], bool] | None = None
        #: This says whether the workers are on other hosts.
        self.remote = False
        self._placement = segment_cache and Placement(segment_cache, limit)
        self._final: list[VariableCost] | None = None
        self._repeats = RepeatedGenerators()
        self.standalone = standalone
        #: These are the pins that have been sent so far.
        self.pins: dict[PinOffer, bool] = {}
        #: While this is set, the definitions may have other values that the workers hold.
        self.held: HeldSelection | None = None
        #: Sockets may be sent if the data was passed to a process or a queue, which may expect one.
        self.sockets = standalone
        #: This says whether objects that compare by identity are numbered (`transfer.identity`).
        self.keeps_identity = segment_cache is not None and not standalone
        self.captured: CapturedObjects = CapturedObjects()
        self.tables: list[ObjectTable] = []
        self.read_by_functions: set[str] = set()
        self.named_in_strings: set[str] = set()
        self._bound: dict[tuple[int, str], Variable] = {}
        self._skipped: set[tuple[int, str]] = set()
        self.costs = CostCounter()
        self._sources_sent: set[str] = set()
        self._warned: set[object] = set()
        #: By the id of a copy that `open_own` has made, this has the copy and its original.
        self._originals: dict[int, tuple[Any, Any]] = {}

    def refer_to_pins(self) -> None:
        """Send pinned objects by their keys, because the receivers can ask for them."""
        self.extras.pinned = OFFERS.pins

    def variables(self, reads: Iterable[str], maybe: Iterable[str] = ()) -> list[Variable]:
        """Return the notebook's variables of these names that the workers do not have yet."""
        wanted = dict.fromkeys(maybe, True) | {name: name in self.optional for name in reads}
        values = ChainMap(self.namespace, late_names.STAND_INS)
        return [
            Variable(name, values[name], NOTEBOOK, name, optional)
            for name, optional in wanted.items()
            if name in values
            and name not in self.provided
            and name not in ("__builtins__", "__name__", "__spec__", "__loader__")
            and (key := (id(NOTEBOOK), name)) not in self._bound
            and key not in self._skipped
            and not own_variables.is_own(name, values[name])
        ]

    def pending(self) -> list[Any]:
        """Return what must be sent because of what has been pickled. It may have some of that."""
        if not (self.extras.may_need_more or self.modules.hashing):
            return list(self.modules.pending())
        names = self.extras.quoted_names(self.modules)
        self.named_in_strings.update(names)
        hashes = self.extras.hash_variables(self.modules, self.provided)
        unsent = [v for v in hashes if v.key not in self._bound]
        return [*self.variables((), names), *unsent, *self.modules.pending()]

    def forget_values(self) -> None:
        """Let go of the values, once the only worker has them, but remember what they cost."""
        self._final = self.sent(exact=True)
        self.definitions, self._bound, self.generators, self.pins = [], {}, [], {}
        self.captured, self.tables = CapturedObjects(), []

    def names_sent(self) -> set[str]:
        return {n for home, n in self._bound if home == id(NOTEBOOK) and n in self.namespace}

    def labelled(self, value: Any, fallback: str) -> list[Variable]:
        """Return variables that name an argument in errors: its named parts, and then itself."""
        parts: list[Variable] = []
        is_method = isinstance(value, (MethodType, BuiltinMethodType))
        if is_method and not isinstance(value.__self__, ModuleType | None):
            parts = self.labelled(value.__self__, fallback)
        elif isinstance(value, functools.partial):
            inside = {f"{fallback}.args[{at}]": arg for at, arg in enumerate(value.args)}
            inside |= {fallback: value.func, **value.keywords}
            parts = [v for label, arg in inside.items() for v in self.labelled(arg, label)]
        own_name = getattr(value, "__name__", fallback) if callable(value) else fallback
        label = name_in(self.namespace, value) or own_name
        self.extras.note_argument(value)
        if self.held:
            self.held.leave_out(value)
        return [*parts, Variable(label, value, watched=not parts)]

    @gc_pause.paused
    def define(self, obj: Any) -> None:
        """Add ``obj``, and everything that it can reach, to the definitions."""
        while True:
            pickler = DefiningPickler(self, io.BytesIO() if self._placement else Discard())
            pickler.skipped = self._skipped
            modules = self.modules.snapshot()
            try:
                pickler.dump((self.extras.with_ordered_arguments(obj), Tail()))
            except PickleAgain:
                self.modules = modules
            except Exception as error:
                self._leave_out(pickler, obj, error)
                self.modules = modules
            else:
                return self._record(pickler)

    def digest_of(self, function: Any) -> tuple[str | None, set[str]]:
        """Return a digest of a function and all that it reads, or None, and the globals among that."""
        pickler = DefiningPickler(Sender(self.namespace, None), sink := DigestSink())
        digest, reads = sink.digest(pickler, (function, Tail())), pickler.sender.read_by_functions
        # The pickle of one that is among its own globals cannot be wrapped in another call.
        is_recursive = any(self.namespace.get(name) is function for name in reads)
        return None if is_recursive else digest, reads

    def _note_pins(self, payload: Payload) -> None:
        for pin in [pin for pin, is_noted in self.pins.items() if not is_noted]:
            self.pins[pin] = True
            pin.warn_of_changes()
            payload.gpu_bytes = dict(Counter(payload.gpu_bytes) + Counter(pin.gpu_bytes))

    def _leave_out(self, pickler: Pickler, obj: Any, error: Exception) -> None:
        """Leave the innermost optional variable out of the next try, or raise if there is none."""
        roots = [(v.label, v.value) for v in reversed(pickler.open_variables)] or [("an item", obj)]
        is_global = any(v.home is NOTEBOOK for v in pickler.open_variables[-1:])
        refusal = explain(error, pickler.last, roots, "to the workers", is_global=is_global)
        dropped = next((v for v in reversed(pickler.open_variables) if v.optional), None)
        if dropped is None and not self._placement and pickler.open_variables:
            dropped = pickler.open_variables[-1]
        if dropped is None or dropped.key in self._skipped:
            raise refusal from None
        self._skipped.add(dropped.key)
        self.refused[dropped.label] = refusal

    def _record(self, pickler: DefiningPickler) -> None:
        if self._placement:
            placer = self._placer(_KEEP_ITEMS if self.standalone else 0)
            payload, regions = payload_of(pickler, placer, "The data")
            self.definitions.append(payload)
            self._note_pins(payload)
            self.costs.add(pickler.sizes, regions)
            warn_of(pickler, "the data", self._warned)
        self.add_known(pickler.defined)
        if pickler.table:
            self.tables.append(pickler.table)
            if not self.standalone:
                self.captured.add(pickler.table)
        self.generators += pickler.generators
        self._bound.update(pickler.bound)
        self.extras.note_sent()
        self._sources_sent |= self.files

    @gc_pause.paused
    def pack(
        self,
        obj: object,
        what: str,
        items: range = range(1),
        *,
        inline: bool = False,
        placer: Placer | None = None,
    ) -> Payload:
        """Pickle the items with these indices. This may add definitions.

        With ``inline``, the payload takes no segment, and so no descriptor, at any size. A ``placer``
        takes the place of the segment cache.
        """
        if self.extras.note_items(obj):
            self._define_pending()
        obj = numpy_nan.marked(obj)
        if not inline and (payload := pack_plain(obj, what)):
            return payload
        while True:
            pickler, tables = ItemPickler(self, io.BytesIO()), len(self.captured.tables)
            dump_or_explain(pickler, obj, what, "to the workers")
            self._define_pending()
            # The items' classes may have brought globals that hold the items themselves.
            if len(self.captured.tables) == tables or not pickler.holds_captured():
                break
        warn_of(pickler, "the items", self._warned)
        self._repeats.note(pickler.generators, items)
        assert self._placement
        self._placement.reused_bytes = 0
        if inline:
            payload = payload_of(pickler, None, what, math.inf)[0]
        else:
            placer = placer or self._placer(_KEEP_ITEMS)
            payload = payload_of(pickler, placer, what)[0]
        payload.reused_bytes = self._placement.reused_bytes
        self._note_pins(payload)
        objects = pickler.numbering.objects
        if self._originals:
            objects = [self._originals.get(id(obj), (obj, obj))[1] for obj in objects]
        table = ObjectTable.register(objects)
        payload.serial, payload.keep = table.serial, (payload.keep, table)
        return payload

    @gc_pause.paused
    def open_own(self, payload: Payload) -> Any:
        """Return a copy of what `pack` was given, which can be packed in its place later.

        An object that a worker returns unchanged then still comes back as the original.
        """
        try:
            loaded = Unpacker(payload, self).load()
        except Exception as error:
            problem = f"The item could not be rebuilt: {type(error).__name__}: {error}"
            raise TransferError(problem) from error
        if not payload.serial:
            return loaded
        originals = cast(tuple[Any, ObjectTable], payload.keep)[1].objects
        self._originals |= {id(c): (c, o) for c, o in zip(loaded[1], originals, strict=True)}
        return loaded[0]

    def _define_pending(self) -> None:
        if more := self.pending():
            self.define(more)
        self.extras.note_sent()

    @gc_pause.paused
    def unpack(self, payload: Payload) -> Any:
        unpacker = Unpacker(payload, self, apart=True)
        if payload.digests:
            unpacker.unchanged = unchanged_objects(payload.digests)
        return unpacker.load()

    def sources(self) -> dict[str, list[str]]:
        """Return the text of the cells whose code travels, for the workers' tracebacks."""
        new = self.files - self._sources_sent
        return {file: lines for file in new if (lines := cell_lines(file))}

    def sent(self, *, exact: bool = False) -> list[VariableCost]:
        """Return the cost of each variable that went to every worker, as `CostCounter.of` does."""
        if self._final is not None:
            return self._final
        values = {v.label: v.value for v in self._bound.values() if v.watched or v.optional}
        return self.costs.of(values, self.tokens, self.extras.pinned, exact=exact)

    def _placer(self, least: int) -> Placer:
        assert self._placement
        return functools.partial(self._placement.place, least, frozen=self.frozen)
