"""These classes are a worker's copies of held values. Each can tell whether a run has changed it."""

import abc
import time
from collections.abc import Iterable, Sequence
from typing import Any

from nbpar.transfer import gc_pause
from nbpar.transfer.code.caches import StrictCacheRules
from nbpar.transfer.code.variables import Variable, nothing
from nbpar.transfer.held.compiled import DigestSink
from nbpar.transfer.held.plain import digest_of
from nbpar.transfer.memory.mappings import live_mappings
from nbpar.transfer.mutations import Record, full_digest, written_labels
from nbpar.transfer.payload import Payload
from nbpar.transfer.pickler import Pickler
from .pin_payloads import PinReader

#: Telling a filled cache from a write may take this many seconds.
_RECORD_SECONDS = 0.25
#: After a check of a pin that took longer than this, the kernel does not wait for the later ones.
_QUICK_SECONDS = 0.002


def _attribute_names(kind: type) -> set[str]:
    return {name for name in vars(kind) if not name.startswith("__")}


class HeldCopy(abc.ABC):
    """This is the base of the three kinds of copy."""

    value: Any
    #: These objects came with the value, which is of use only in a run that has the same ones.
    references: Sequence[Any] = ()
    #: So many of the worker's mappings of segments belong to this copy.
    mappings = 0
    #: Whether a check has found a change that is certainly a write of the user's code.
    is_written = False
    #: Whether its check should wait until the kernel has had the run's results.
    can_be_checked_later = False
    #: The notebook's classes that it uses must last as long. Each has the names of its attributes.
    classes: dict[type, set[str]]

    def note_classes(self, objects: Iterable[Any]) -> None:
        kinds = [obj for obj in objects if issubclass(type(obj), type)]
        related = {base for kind in kinds for each in (kind, type(kind)) for base in each.__mro__}
        self.classes = {k: _attribute_names(k) for k in related if k.__module__ == "__main__"}

    def has_changed_classes(self) -> bool:
        """Return whether a class has a new attribute. A later run would put back only the old ones."""
        return any(_attribute_names(kind) - names for kind, names in self.classes.items())

    @abc.abstractmethod
    def has_changed(self) -> bool:
        """Return whether the copy may differ from the notebook's value."""


class PlainCopy(HeldCopy):
    """This is a copy of a long container of built-in types."""

    can_be_checked_later = True

    @gc_pause.paused
    def __init__(self, payload: Payload) -> None:
        self.value, self.classes = PinReader(()).read(payload)[0], {}
        self._digest = digest_of(self.value)

    def has_changed(self) -> bool:
        try:
            return digest_of(self.value) != self._digest
        except ValueError:  # It is no longer plain.
            return True


class PinCopy(HeldCopy):
    """This is a copy of any other pinned object."""

    @gc_pause.paused
    def __init__(self, payload: Payload, references: list[Any]) -> None:
        self.references, before = references, live_mappings()
        reader = PinReader(references)
        self.value, self._mapped = reader.read(payload)
        self._variables, self.mappings = reader.variables, max(0, live_mappings() - before)
        self._functions = reader.functions
        self.note_classes(references)
        self._record = Record(self._data(), time.perf_counter() + _RECORD_SECONDS)
        self._digest: Any = full_digest(self._data(), self._mapped)

    def _data(self) -> list[Any]:
        """Return the value, and all that the functions in it have or read."""
        now = (value if home is None else home.get(name) for home, name, value in self._variables)
        own = ((f.__defaults__, f.__kwdefaults__, vars(f)) for f in self._functions)
        return [self.value, *now, *own]

    @gc_pause.paused
    def has_changed(self) -> bool:
        began, has_changed = time.perf_counter(), self._compare()
        self.can_be_checked_later = time.perf_counter() - began > _QUICK_SECONDS
        return has_changed

    def _compare(self) -> bool:
        before, self._digest = self._digest, full_digest(self._data(), self._mapped)
        if not (before and self._digest):
            return True
        is_overwritten = bool(written_labels(self._mapped))
        if self._digest[0] == before[0]:
            self.is_written = is_overwritten or self._digest[1] != before[1]
            return self.is_written
        has_same_arrays = set(before[1]) <= set(self._digest[1]) and not is_overwritten
        # Many objects fill a cache when they are only read, and that is worth keeping.
        differs = self._record.compare(self._data(), time.perf_counter() + _RECORD_SECONDS)
        is_set_up = any(
            v is None and home and home.get(n) is not v for home, n, v in self._variables
        )
        self.is_written = bool(differs) and not is_set_up
        if differs is False and has_same_arrays:
            deadline = time.perf_counter() + _RECORD_SECONDS
            return self._record.compare(self._data(), deadline, StrictCacheRules()) is not False
        return True


class _InputPickler(Pickler):
    """This pickles a function with all that it reads, apart from the ``written`` globals."""

    def __init__(self, sink: DigestSink, written: list[str]) -> None:
        super().__init__(sink)
        self._written = written

    def _reduce_variable(self, variable: Variable) -> Any:
        is_own = variable.home is not None and variable.name in self._written
        return (nothing, ()) if is_own else super()._reduce_variable(variable)


class CompiledCopy(HeldCopy):
    """This is a compiled function. It is spoilt if the worker changes a value that it reads."""

    def __init__(self, function: Any, written: list[str]) -> None:
        self.value, self._written, self.classes = function, written, {}
        self._digest: str | None = None

    def begin_run(self) -> None:
        """Note what the function reads, now that the run's variables have all arrived."""
        pickler = _InputPickler(sink := DigestSink(), self._written)
        self._digest = sink.digest(pickler, self.value)
        self.note_classes(pickler.defined)

    def has_changed(self) -> bool:
        now = (sink := DigestSink()).digest(_InputPickler(sink, self._written), self.value)
        return now is None or now != self._digest
