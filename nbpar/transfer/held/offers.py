"""This module is the kernel's record of the values that workers may hold."""

import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from nbpar import system
from nbpar.transfer.payload import Payload

#: Idle workers hold a long container for this many seconds, while this share of memory is free.
_PLAIN_SECONDS, _FREE_SHARE = 60.0, 0.25


class Reference(NamedTuple):
    """This is what a pickle has in the place of a held value."""

    key: str
    #: Whether the value is large, and has only built-in types in it.
    is_plain: bool
    is_pin: bool


class Offer:
    """This is a value that a pickle refers to by its key, and that a worker can ask for."""

    #: These travel with every reference, because the value needs them as they are in that run.
    references: Sequence[Any] = ()

    def __init__(self, key: str, nbytes: int, *, is_plain: bool) -> None:
        self.key, self.nbytes, self.is_plain = key, nbytes, is_plain

    def payload(self, *, remote: bool) -> Payload:
        raise NotImplementedError

    def reference(self) -> Any:
        """Return the reduction that stands for the value."""
        facts = self.key, self.is_plain, isinstance(self, PinOffer)
        return _open, (facts, list(self.references))


class PinOffer(Offer):
    """This is the offer of a pinned object, as the sender sees it."""

    #: These are the names in its functions' code, and the files of that code.
    names: frozenset[str]
    files: set[str]
    #: By device, these are the bytes that a worker will put on a GPU.
    gpu_bytes: dict[str, int]
    #: Whether a part of it is in the shared heap.
    has_shared_memory: bool

    def target(self) -> Any:
        """Return the object that `nbpar.pin` gave the notebook, or None if that was dropped."""
        raise NotImplementedError

    def copy(self) -> Any:
        """Return a new copy of the object, as the workers have it."""
        raise NotImplementedError

    def warn_of_changes(self) -> None:
        raise NotImplementedError


class Offers:
    """This knows which values are on offer, and which of them are still worth holding."""

    def __init__(self) -> None:
        self.by_key: weakref.WeakValueDictionary[str, Offer] = weakref.WeakValueDictionary()
        #: These are by the id of the object that the notebook has.
        self.pins: dict[int, PinOffer] = {}
        #: This has the latest key of each compiled function.
        self.compiled: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        #: By key, the id of each of the last run's long containers if it was a variable's value.
        self._plain: dict[str, int | None] = {}
        self._plain_since, self._namespace = 0.0, dict[str, Any]()
        #: In a worker, these return its copy of a value and of a compiled function.
        self.open: Callable[[Reference, list[Any]], Any] | None = None
        self.reuse: Callable[[str, list[str], Any], Any] = lambda key, written, new: new

    def live_pins(self) -> list[PinOffer]:
        for ident, pin in list(self.pins.items()):
            if pin.target() is None and self.pins.get(ident) is pin:
                self.pins.pop(ident, None)
        return list(self.pins.values())

    def for_run(self, plain: Iterable[tuple[str, Any]], namespace: dict[str, Any]) -> set[str]:
        """Note a run's long containers with their keys, and return the keys that its workers hold."""
        self._plain = {key: id(value) for key, value in plain}
        if self._plain:
            named = set(map(id, list(namespace.values())))
            self._plain = {key: at if at in named else None for key, at in self._plain.items()}
            self._plain_since, self._namespace = time.monotonic(), namespace
        return self._lasting() | self._plain.keys()

    def for_idle_workers(self) -> set[str]:
        """Return the keys that are worth holding while no run is going on."""
        if not self._plain or time.monotonic() - self._plain_since > _PLAIN_SECONDS:
            return self._lasting()
        memory, named = system.memory(), {None, *map(id, list(self._namespace.values()))}
        has_room = memory.spare > _FREE_SHARE * memory.limit
        return self._lasting() | {k for k, at in self._plain.items() if at in named and has_room}

    def _lasting(self) -> set[str]:
        if not (self.pins or self.compiled):
            return set()
        return {*(pin.key for pin in self.live_pins()), *self.compiled.copy().values()}


OFFERS = Offers()


def _open(facts: tuple[str, bool, bool], references: list[Any]) -> Any:
    if isinstance(own := OFFERS.by_key.get(facts[0]), PinOffer):
        return own.target()  # This process is opening a pickle that it made itself.
    assert OFFERS.open
    return OFFERS.open(Reference(*facts), references)
