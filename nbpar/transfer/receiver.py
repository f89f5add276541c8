"""The receiver is a worker's end of one run's transfers. The sender's module explains both.

A worker outlives its run, so the receiver notes what each definition changes, and undoes that.
"""

import linecache
from collections.abc import Collection
from typing import Any, NamedTuple

from nbpar.adapters.dynamo_internals import added_globals
from . import gc_pause
from .code import class_ids
from .frame_variables import FailedFrames
from .identity.returning import ResultPickler
from .objects import numpy_nan
from .objects.numbering import ObjectTable, TableIndex
from .packing import dump_or_explain, pack_plain, payload_of, warn_of
from .payload import Endpoint, MappedSegment, Payload, Unpacker, place_apart

_MISSING = object()


class Binding(NamedTuple):
    """This is a watched variable as it arrived in a worker."""

    label: str
    value: Any
    home: Any
    name: str


def note_sources(sources: dict[str, list[str]]) -> None:
    for file, lines in sources.items():
        linecache.cache[file] = sum(map(len, lines)), None, lines, file


class Receiver(Endpoint):
    """This is a worker's end of a run, which opens definitions and items, and pickles results.

    If it is ``isolated``, writes to the shared heap stay in this process, as other writes do.
    """

    updates_classes = from_starter = True

    def __init__(
        self, namespace: dict[str, Any], *, remote: bool = False, isolated: bool = False
    ) -> None:
        super().__init__(namespace)
        self._remote = remote
        self._copies: dict[int, memoryview] | None = {} if isolated else None
        self.generators: list[tuple[str, Any]] = []
        self.watched: list[Binding] = []
        self.mapped: list[MappedSegment] = []
        #: These are the segments that were lent with the current chunk.
        self.lent: list[MappedSegment] = []
        self.files: set[str] = set()
        #: These are the ids of the pinned objects in the run, which have a check of their own.
        self.pinned: set[int] = set()
        #: These are the globals and attributes that were set, each as its home, name and value.
        self.bound: list[tuple[Any, str, Any]] = []
        self._originals: dict[tuple[Any, str], Any] = {}
        self._provided: dict[str, Any] = {}
        self._warned: set[object] = set()
        #: These are the numbered objects that came with the current chunk.
        self.in_chunk = TableIndex()
        #: In a pool's worker, these came with the function of the latest map.
        self.of_function = TableIndex()
        self.failed_frames = FailedFrames(self.tokens, self.bound)

    @gc_pause.paused
    def define(self, payload: Payload) -> Any:
        unpacker = Unpacker(payload, self, self._copies)
        obj, (defined, generators, sources) = unpacker.load()
        self.mapped += unpacker.mapped()
        self.add_known(defined)
        self.generators += generators
        note_sources(sources)
        self.files.update(sources)
        return obj

    @gc_pause.paused
    def unpack(self, payload: Payload) -> Any:
        loaded = (unpacker := Unpacker(payload, self, self._copies)).load()
        self.lent += unpacker.mapped() if payload.lent else ()
        if not payload.serial:
            return loaded
        items, objects = loaded
        if objects:
            self.in_chunk.add(ObjectTable(payload.serial, objects))
        return items

    def end_chunk(self) -> None:
        """Let go of the chunk's items, once its results and errors have been pickled."""
        self.failed_frames.variables.clear()
        self.lent.clear()
        if self.in_chunk.tables:
            self.in_chunk = TableIndex()

    @gc_pause.paused
    def pack(self, obj: object, what: str) -> Payload:
        obj = numpy_nan.marked(obj)
        if payload := pack_plain(obj, what):
            return payload
        pickler = ResultPickler(self.tokens, (self.in_chunk, self.of_function, self.captured))
        pickler.remote, pickler.frame_variables = self._remote, self.failed_frames.variables
        dump_or_explain(pickler, obj, what, "back from the worker")
        warn_of(pickler, "a result", self._warned)
        payload = payload_of(pickler, place_apart, what)[0]
        payload.digests = pickler.digests()
        return payload

    def provide(self, variables: dict[str, Any]) -> None:
        """Give the namespace these variables, until the kernel sends others of their names."""
        self._provided = dict(variables)
        self.namespace.update(variables)
        self.bound += [(self.namespace, name, value) for name, value in variables.items()]

    def bind(self, home: Any, name: str, label: str, watched: bool, value: Any) -> None:
        if home is self.namespace and home.get(name) is not self._provided.pop(name, _MISSING):
            value = home.get(name, value)  # What this worker has set since comes first.
        if home is not None:
            self.assign(home, name, value)
        if home is self.namespace or not isinstance(home, dict | None):
            self.bound.append((home, name, value))
        if watched:
            self.watched.append(Binding(label, value, home, name))

    def assign(self, home: Any, name: str, value: Any) -> None:
        """Set a global or an attribute. A module's or class's is put back when the run ends."""
        if isinstance(home, dict):
            home[name] = value
            return
        self._originals.setdefault((home, name), vars(home).get(name, _MISSING))
        setattr(home, name, value)

    def close(self, keep_classes: Collection[type]) -> None:
        """Drop everything that the run brought or made."""
        while self._originals:
            (home, name), original = self._originals.popitem()
            if original is not _MISSING:
                setattr(home, name, original)
            elif name in vars(home):
                delattr(home, name)
        # The methods of a class that stays may have been compiled.
        for_compiled_code = added_globals(self.namespace) if keep_classes else {}
        self.bound.clear()
        self.gpu_copies.clear()
        self._copies = None
        self.captured, self.in_chunk, self.of_function = TableIndex(), TableIndex(), TableIndex()
        class_ids.forget_copies(keep_classes)
        for file in self.files:
            linecache.cache.pop(file, None)
        for held in (self.namespace, self.known, self.generators, self.watched, self.mapped):
            held.clear()
        self.namespace.update(for_compiled_code)
