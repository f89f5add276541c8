"""The two ends of one run's transfers.

A function or class crosses once, from the `Origin` to each `Replica`. From then on both ends
refer to it by a token, so a result that comes back cannot alter the original.
"""

from __future__ import annotations

import errno
import functools
import inspect
import io
import linecache
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .. import units
from ..errors import MemoryLimitError, NbparError, TransferError, add_note, warn
from ..system.descriptors import census
from . import definitions, inheritance, kin
from .generators import Repeats
from .modules import ModuleReach
from .parcel import Arrival, Keeper, Mapped, Parcel, wrap
from .pickler import Discard, Pickler, dump_plain
from .reach import names_in
from .route import explain
from .stash import Place, Stash
from .variables import NOTEBOOK, Variable
from .views import SMALL, Region

#: An item's array is worth keeping a segment for from this size on.
_KEEP_ITEMS = 1 << 20
_FRAMES = 128 << 10
_ATOMS = (int, float, bool, str, bytes, type(None))
_MISSING = object()


@dataclass
class Sent:
    """One variable's cost: ``shared`` bytes once, and ``copied`` bytes in every worker."""

    label: str
    kind: str
    shared: int
    copied: int


class Binding(NamedTuple):
    label: str
    value: Any
    home: Any
    name: str


def _wrap(pickler: Pickler, keeper: Keeper | None, what: str) -> tuple[Parcel, list[Region]]:
    assert isinstance(pickler.sink, io.BytesIO)
    stream = pickler.sink.getbuffer()
    parcel, regions = _fitted(what, stream, pickler.views, pickler.buffers, pickler.handles, keeper)
    parcel.keep = pickler.keep
    return parcel, regions


def _fitted(what: str, *parts: Any) -> tuple[Parcel, list[Region]]:
    try:
        return wrap(*parts)
    except OSError as error:
        remedy = census() if error.errno == errno.EMFILE else "Free some memory or disk space."
        raise TransferError(
            f"{what} could not be put in shared memory: {error.strerror}.\n  {remedy}"
        ) from None


def _pack_plain(obj: object, what: str) -> Parcel | None:
    stream = dump_plain(obj)
    return None if stream is None else _fitted(what, stream, [], [], [], None)[0]


class _Short(Discard):
    def write(self, data: Any) -> None:
        super().write(data)
        if self.size > _FRAMES:
            raise OverflowError


def _small_size(value: object, tokens: dict[int, int]) -> int | None:
    """The bytes that a value adds to each worker, if they are few."""
    pickler = Pickler(sink := _Short(), tokens)
    try:
        pickler.dump(value)
    except Exception:
        return None
    finally:
        pickler.release()
    return sink.size + sum(view.extent for view in pickler.views if view.extent <= SMALL)


def _warn_of(pickler: Pickler, what: str, told: set[object]) -> None:
    for label, text in pickler.cautions:
        if (label, text) not in told:
            told.add((label, text))
            warn(f"An array or tensor in {f'`{label}`' if label else what} {text}.")


def _is_slight(value: Any) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict) and len(value) <= 100:
        parts = (*value, *value.values()) if isinstance(value, dict) else value
        return all(type(part) in _ATOMS for part in parts)
    return type(value) in _ATOMS and sys.getsizeof(value) < 4096


def note_sources(sources: dict[str, list[str]]) -> None:
    for file, lines in sources.items():
        linecache.cache[file] = sum(map(len, lines)), None, lines, file


class _OriginPickler(Pickler):
    departs = True

    def __init__(self, origin: Origin, sink: Any) -> None:
        super().__init__(sink, origin.tokens)
        self.origin = origin
        #: The code of classes that came from this process's starter.
        self._inherited: set[int] = set()

    def dump(self, obj: Any) -> None:
        with inheritance.departing(self.handles):
            super().dump(obj)

    def choose(self, kind: type) -> Any:
        reducer = inheritance.reducer_for(kind, sockets=self.origin.sockets)
        return (lambda _, obj: reducer(obj)) if reducer else super().choose(kind)

    def globals_of(self, code: CodeType, scope: dict[str, Any]) -> tuple[Any, list[Variable]]:
        origin, names = self.origin, names_in(code)
        origin.files.add(code.co_filename)
        origin.modules.add_names(names.mentioned, direct=scope is origin.namespace)
        if scope is not origin.namespace:
            return super().globals_of(code, scope)
        origin.read_by_functions.update(names.reads)
        variables = origin.variables(names.reads, names.quoted)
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
        self.origin.modules.add_importable(obj)

    def reduce_module(self, module: ModuleType) -> Any:
        self.origin.modules.add_module(module)
        return super().reduce_module(module)


class _Tail:
    """Pickled last, when the rest has shown what else is in reach."""


class _DefiningPickler(_OriginPickler):
    """Sends definitions and globals in full."""

    def define_class(self, kind: type) -> Any:
        self.defined.append(kind)
        if self.origin.letter and kin.is_copy(kind):
            self._note_inherited(vars(kind).values())
        return definitions.reduce_class(kind, fresh=True)

    def choose(self, kind: type) -> Any:
        return _DefiningPickler._reduce_tail if kind is _Tail else super().choose(kind)

    def _reduce_tail(self, _: _Tail) -> Any:
        origin = self.origin
        # Under its own name too, so that stock pickle (torch.save) can find it in the worker.
        names = [getattr(obj, "__name__", "") for obj in self.defined]
        named = [
            n for n, obj in zip(names, self.defined, strict=True) if origin.namespace.get(n) is obj
        ]
        more: list[Any] = [v for v in origin.variables(named) if v.key not in self.bound]
        more += origin.modules.pending()
        if more:
            return _last, (more, _Tail())
        return _last, ((list(self.defined), list(self.generators), origin.sources()),)


def _last(*values: Any) -> Any:
    return values[-1]


class _ItemPickler(_OriginPickler):
    """Hoists classes and globals into definitions, which each worker then receives once."""

    def define_class(self, kind: type) -> Any:
        self.origin.define(kind)
        return self.token(kind)

    def globals_of(self, code: CodeType, scope: dict[str, Any]) -> tuple[Any, list[Variable]]:
        home, variables = super().globals_of(code, scope)
        if home is not NOTEBOOK:
            return home, variables
        if variables:
            self.origin.define(variables)
        return home, []


class Origin:
    """The notebook's end."""

    updates_classes = from_starter = False

    def __init__(
        self,
        namespace: dict[str, Any],
        stash: Stash | None,
        limit: int | None = None,
        *,
        letter: bool = False,
    ) -> None:
        """With no ``stash``, nothing is copied: the pickling only finds what is in reach."""
        self.namespace = namespace
        self.known: list[Any] = []
        self.tokens: dict[int, int] = {}
        #: Every worker opens these, in order, before any later item.
        self.definitions: list[Parcel] = []
        self.generators: list[tuple[str, Any]] = []
        self.modules = ModuleReach()
        self.files: set[str] = set()
        #: Names that the worker defines itself, and names that it may not need.
        self.provided: set[str] = set()
        self.optional: set[str] = set()
        #: Why each optional variable that was left out could not be sent.
        self.refused: dict[str, TransferError] = {}
        #: Whether the items cannot change during the run, which saves comparing them again.
        self.frozen = False
        self._stash = stash
        self._limit = limit
        self._final: list[Sent] | None = None
        self._repeats = Repeats()
        self.letter = letter
        #: Whether the data was passed to a process or a queue, which may be meant to get a socket.
        self.sockets = letter
        self.read_by_functions: set[str] = set()
        self._bound: dict[tuple[int, str], Variable] = {}
        self._skipped: set[tuple[int, str]] = set()
        self._shared: Counter[str] = Counter()
        self._copied: Counter[str] = Counter()
        self._sources_sent: set[str] = set()
        self._told: set[object] = set()
        self._epoch = object()

    def variables(self, reads: Iterable[str], maybe: Iterable[str] = ()) -> list[Variable]:
        """The notebook's variables of these names that the workers do not have yet."""
        wanted = dict.fromkeys(maybe, True) | {name: name in self.optional for name in reads}
        return [
            Variable(name, self.namespace[name], NOTEBOOK, name, optional)
            for name, optional in wanted.items()
            if name in self.namespace
            and name not in self.provided
            and name not in ("__builtins__", "__name__", "__spec__", "__loader__")
            and (key := (id(NOTEBOOK), name)) not in self._bound
            and key not in self._skipped
        ]

    def forget_values(self) -> None:
        """Once the only worker has them. What they cost is remembered."""
        self._final = self.sent(exact=True)
        self.definitions, self._bound, self.generators = [], {}, []

    def names_sent(self) -> set[str]:
        return {name for home, name in self._bound if home == id(NOTEBOOK)}

    def labelled(self, value: Any, fallback: str) -> list[Variable]:
        """An argument, after the parts of it that have names of their own in the notebook."""
        parts: list[Variable] = []
        if isinstance(value, (MethodType, BuiltinMethodType)) and not isinstance(
            value.__self__, ModuleType | None
        ):
            parts = self.labelled(value.__self__, fallback)
        elif isinstance(value, functools.partial):
            inside = {f"{fallback}.args[{at}]": arg for at, arg in enumerate(value.args)}
            inside |= {fallback: value.func, **value.keywords}
            parts = [v for label, arg in inside.items() for v in self.labelled(arg, label)]
        names = (n for n, v in list(self.namespace.items()) if v is value and n[:1] != "_")
        label = next(names, getattr(value, "__name__", fallback) if callable(value) else fallback)
        return [*parts, Variable(label, value, watched=not parts)]

    def define(self, obj: Any) -> None:
        """Add ``obj``, and everything that it can reach, to the definitions."""
        while True:
            pickler = _DefiningPickler(self, io.BytesIO() if self._stash else Discard())
            pickler.skipped = self._skipped
            modules = self.modules.snapshot()
            try:
                try:
                    pickler.dump((obj, _Tail()))
                except Exception as error:
                    self._leave_out(pickler, obj, error)
                    self.modules = modules
                    continue
                self._record(pickler)
                return
            finally:
                pickler.release()

    def _leave_out(self, pickler: Pickler, obj: Any, error: Exception) -> None:
        roots = [(v.label, v.value) for v in reversed(pickler.open)] or [("an item", obj)]
        refusal = explain(error, pickler.last, roots, "to the workers")
        spare = next((v for v in reversed(pickler.open) if v.optional), None)
        if spare is None and not self._stash and pickler.open:
            spare = pickler.open[-1]
        if spare is None or spare.key in self._skipped:
            raise refusal from None
        self._skipped.add(spare.key)
        self.refused[spare.label] = refusal

    def _record(self, pickler: Pickler) -> None:
        if self._stash:
            parcel, regions = _wrap(pickler, self._keeper(_KEEP_ITEMS * self.letter), "The data")
            self.definitions.append(parcel)
            self._copied.update(pickler.sizes)
            for region in regions:
                (self._shared if region.size > SMALL else self._copied)[region.view.label] += (
                    region.size
                )
            _warn_of(pickler, "the data", self._told)
        for obj in pickler.defined:
            self.tokens[id(obj)] = len(self.known)
            self.known.append(obj)
        self.generators += pickler.generators
        self._bound.update(pickler.bound)
        self._sources_sent |= self.files

    def pack(self, obj: object, what: str, items: range = range(1)) -> Parcel:
        """Pickle the items with these indices. This may add definitions."""
        if parcel := _pack_plain(obj, what):
            return parcel
        pickler = _ItemPickler(self, io.BytesIO())
        try:
            _dump(pickler, obj, what, "to the workers")
            if more := self.modules.pending():
                self.define(more)
            _warn_of(pickler, "the items", self._told)
            self._repeats.note(pickler.generators, items)
            return _wrap(pickler, self._keeper(_KEEP_ITEMS), what)[0]
        finally:
            pickler.release()

    def unpack(self, parcel: Parcel) -> Any:
        return Arrival(parcel, self).load()

    def bind(self, home: Any, name: str, label: str, watched: bool, value: Any) -> None:
        if home is not None:
            home[name] = value  # always a returned function's own globals

    def sources(self) -> dict[str, list[str]]:
        """The text of the cells whose code travels, for the workers' tracebacks."""
        cached: Any = {
            file: linecache.cache.get(file, ()) for file in self.files - self._sources_sent
        }
        return {file: e[2] for file, e in cached.items() if len(e) == 4 and e[1] is None}

    @property
    def shared_bytes(self) -> int:
        return sum(list(self._shared.values()))

    def sent(self, *, exact: bool = False) -> list[Sent]:
        """The data that went to every worker, largest first.

        Copied sizes are known to a 64 KiB frame; ``exact`` measures the small ones again.
        """
        if self._final is not None:
            return self._final
        values = {v.label: v.value for v in self._bound.values() if v.watched or v.optional}
        rows = []
        for label, value in values.items():
            shared, copied = self._shared[label], self._copied[label]
            if shared or copied > _FRAMES or not definitions.is_code(value):
                if exact and copied <= _FRAMES:
                    copied = _small_size(value, self.tokens) or copied
                rows.append(Sent(label, type(value).__name__, shared, copied))
        return sorted(rows, key=lambda row: -row.shared - row.copied)

    def _keeper(self, least: int) -> Keeper:
        def keep(regions: list[Region]) -> dict[Region, Place]:
            assert self._stash
            worth = [region for region in regions if region.size >= least]
            if not worth:
                return {}
            try:
                if self._limit and (size := sum(region.size for region in worth)) > self._limit:
                    raise MemoryLimitError(
                        f"The data is {units.size(size)}, and the run may use {units.size(self._limit)}. "
                        "Nothing was copied.\n  Raise --max-memory (max_memory=), or send a part at a time."
                    )
                places = self._stash.place(worth, self._epoch, frozen=self.frozen)
            except MemoryLimitError as error:
                if (largest := max(worth, key=lambda region: region.size)).view.label:
                    add_note(
                        error, f"{units.size(largest.size)} of it is in `{largest.view.label}`."
                    )
                raise
            return dict(zip(worth, places, strict=True))

        return keep


def _dump(pickler: Pickler, obj: object, what: str, direction: str) -> None:
    try:
        pickler.dump(obj)
    except NbparError:
        raise
    except Exception as error:
        root = obj[0] if isinstance(obj, list) and len(obj) == 1 else obj
        roots = [(v.label, v.value) for v in reversed(pickler.open) if v.label] or [(what, root)]
        raise explain(error, pickler.last, roots, direction) from None


class Replica:
    """A worker's end."""

    updates_classes = from_starter = True

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.known: list[Any] = []
        self.tokens: dict[int, int] = {}
        self.generators: list[tuple[str, Any]] = []
        self.watched: list[Binding] = []
        self.mapped: list[Mapped] = []
        self.files: set[str] = set()
        #: The globals and attributes that were set, as home, name and value.
        self.bound: list[tuple[Any, str, Any]] = []
        self._originals: dict[tuple[Any, str], Any] = {}
        self._told: set[object] = set()

    def define(self, parcel: Parcel) -> Any:
        arrival = Arrival(parcel, self)
        obj, (defined, generators, sources) = arrival.load()
        self.mapped += arrival.mapped()
        for definition in defined:
            self.tokens[id(definition)] = len(self.known)
            self.known.append(definition)
        self.generators += generators
        note_sources(sources)
        self.files.update(sources)
        return obj

    def unpack(self, parcel: Parcel) -> Any:
        return Arrival(parcel, self).load()

    def pack(self, obj: object, what: str) -> Parcel:
        if parcel := _pack_plain(obj, what):
            return parcel
        pickler = Pickler(io.BytesIO(), self.tokens)
        try:
            _dump(pickler, obj, what, "back from the worker")
            _warn_of(pickler, "a result", self._told)
            return _wrap(pickler, None, what)[0]
        finally:
            pickler.release()

    def bind(self, home: Any, name: str, label: str, watched: bool, value: Any) -> None:
        if home is self.namespace:
            value = home.get(name, value)  # What this worker has set since comes first.
        if home is not None:
            self.assign(home, name, value)
        if home is self.namespace or not isinstance(home, dict | None):
            self.bound.append((home, name, value))
        if watched:
            self.watched.append(Binding(label, value, home, name))

    def assign(self, home: Any, name: str, value: Any) -> None:
        """A module's or class's attribute is put back when the run ends."""
        if isinstance(home, dict):
            home[name] = value
            return
        self._originals.setdefault((home, name), vars(home).get(name, _MISSING))
        setattr(home, name, value)

    def close(self) -> None:
        """Drop everything that the run brought or made."""
        while self._originals:
            (home, name), original = self._originals.popitem()
            if original is not _MISSING:
                setattr(home, name, original)
            elif name in vars(home):
                delattr(home, name)
        self.bound.clear()
        kin.forget_copies()
        for file in self.files:
            linecache.cache.pop(file, None)
        for held in (self.namespace, self.known, self.generators, self.watched, self.mapped):
            held.clear()
