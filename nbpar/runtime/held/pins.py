"""This module is the kernel's side of `nbpar.pin`.

The object is pickled once. The notebook gets a copy from that same payload, so that it has what the
workers have, and the sender knows that copy by its identity.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from nbpar.errors import warn
from nbpar.transfer import gc_pause
from nbpar.transfer.code.code_names import is_users_module, name_in
from nbpar.transfer.held.offers import OFFERS, PinOffer
from nbpar.transfer.objects.type_checks import ATOMS, is_code
from nbpar.transfer.payload import Payload
from .pin_changes import GONE, ChangeWatch
from .pin_payloads import PinPickler, PinReader


def _subclass_of(base: Any) -> Any:
    members: dict[str, Any] = {"__module__": "builtins"}
    members["__reduce_ex__"] = lambda self, _: (base, (base(self),))
    members["__repr__"] = lambda self: repr(base(self))
    return type(base.__name__, (base,), members)


#: pickle offers no hook for these types, so the notebook's copy is of a subclass.
_SUBCLASSES = {
    k: _subclass_of(k) for k in (dict, list, tuple, set, frozenset, str, bytes, bytearray)
}
_BASES = {subclass: base for base, subclass in _SUBCLASSES.items()}


class _CountedReference:
    """This acts as a weak reference, for an object that allows none."""

    def __init__(self, obj: Any) -> None:
        self._obj, self._unused = obj, object()

    def __call__(self) -> Any:
        return self._obj if sys.getrefcount(self._obj) > sys.getrefcount(self._unused) else None


class Pin(PinOffer):
    """This is a pinned object's payload, and what is known of the notebook's copy."""

    def __init__(self, payload: Payload, pickler: PinPickler, label: str) -> None:
        super().__init__(os.urandom(12).hex(), payload.nbytes, is_plain=pickler.is_plain)
        self.gpu_bytes, self.has_shared_memory = payload.gpu_bytes, pickler.has_shared_memory
        own = [obj for obj in pickler.imported() if is_users_module(obj.__module__)]
        self.references = [*pickler.references, *own]
        self.names, self.files = frozenset(pickler.names), pickler.files
        self._payloads, self._label = {False: payload}, label
        self._target: Callable[[], Any] = lambda: None
        #: Each watch comes with a function that words the warning, given the pin's name.
        self._watches: list[tuple[ChangeWatch, Callable[[str], str]]] = []

    @property
    def label(self) -> str:
        return name_in(vars(sys.modules["__main__"]), self.target()) or self._label

    def target(self) -> Any:
        return self._target()

    def copy(self) -> Any:
        return PinReader(self.references).read(self._payloads[False])[0]

    def payload(self, *, remote: bool) -> Payload:
        remote = remote and not self.is_plain
        if remote not in self._payloads:
            pickler = PinPickler(self.references, remote=True)
            self._payloads[remote] = pickler.write(self.copy(), self._label)
        return self._payloads[remote]

    def register(self, target: Any) -> None:
        ident = id(target)
        try:
            self._target = weakref.ref(target, lambda _: OFFERS.pins.pop(ident, None))
        except TypeError:
            self._target = _CountedReference(target)
        OFFERS.pins[ident] = OFFERS.by_key[self.key] = self

    def watch(self, getter: Callable[[], Any], subject: Callable[[str], str]) -> None:
        self._watches.append((ChangeWatch(getter), subject))

    def warn_of_changes(self) -> None:
        if changed := next((entry for entry in self._watches if entry[0].has_changed()), None):
            self._watches.remove(changed)
            warn(
                f"{changed[1](self.label)}, but the workers have `{self.label}` as it was when it "
                "was pinned. To send the change, call nbpar.pin again."
            )


def _or_gone(reference: Callable[[], Any]) -> Any:
    return GONE if (obj := reference()) is None else obj


def _getter_of(obj: Any, namespace: dict[str, Any], name: str | None) -> Callable[[], Any]:
    """Return a function that gives the object for as long as it exists, without keeping it alive."""
    try:
        return functools.partial(_or_gone, weakref.ref(obj))
    except TypeError:
        known = id(obj), type(obj)

    def by_name() -> Any:
        value = namespace.get(name or "")
        return value if (id(value), type(value)) == known else GONE

    return by_name


@gc_pause.paused
def pin(obj: Any, namespace: dict[str, Any]) -> Any:
    """Return the copy that stands for ``obj``, or ``obj`` itself if it costs nothing to send."""
    if type(obj) in ATOMS - _SUBCLASSES.keys():
        return obj
    name = name_in(namespace, obj)
    pickler, label = PinPickler(), name or getattr(obj, "__name__", None) or type(obj).__name__
    source = _BASES[type(obj)](obj) if type(obj) in _BASES else obj
    new = Pin(pickler.write(source, str(label)), pickler, str(label))
    if type(target := new.copy()) in _SUBCLASSES:
        target = _SUBCLASSES[type(target)](target)
    if target is obj and not pickler.defined:
        return obj
    new.register(target)
    if not is_code(target):
        new.watch(functools.partial(_or_gone, new._target), lambda own: f"`{own}` has changed")
    if not is_code(obj) and (original := _getter_of(obj, namespace, name))() is not GONE:
        new.watch(original, lambda _: f"The original{f' `{name}`' * bool(name)} has changed")
    for variable in pickler.bound.values():
        is_global = variable.home is not None and namespace.get(variable.name) is variable.value
        if is_global and variable.value is not obj:
            subject = f"`{variable.name}` has changed"
            getter = functools.partial(namespace.get, variable.name, GONE)
            new.watch(getter, lambda _, subject=subject: subject)  # type: ignore[misc]
    return target


def pinned() -> list[Pin]:
    return [each for each in OFFERS.live_pins() if isinstance(each, Pin)]
