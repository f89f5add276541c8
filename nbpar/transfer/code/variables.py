"""A variable is a named value in a pickle. It is stored in its home as soon as it is rebuilt."""

import sys
from dataclasses import dataclass
from typing import Any

from nbpar.transfer.objects.type_checks import ATOMS
from nbpar.transfer.payload import current_unpacker


class _Notebook:
    """This is a stand-in for the receiver's main namespace."""

    def __reduce__(self) -> Any:
        return _notebook, ()


NOTEBOOK = _Notebook()


def _notebook() -> Any:
    return current_unpacker.get().receiver.namespace


@dataclass(slots=True, eq=False)
class Variable:
    """This is a value to send, with what to call it and where the receiver stores it."""

    #: This is what the user calls it, such as ``dataset`` or ``config.LR``.
    label: str
    value: Any
    #: This namespace, module or class gets the value as ``name``. With None, nothing does.
    home: Any = None
    name: str = ""
    #: An optional variable is left out if it cannot be pickled, because the code may not need it.
    optional: bool = False
    #: A change to a watched variable in a worker is worth a warning.
    watched: bool = True

    @property
    def key(self) -> tuple[int, str]:
        return (id(self.value), self.label) if self.home is None else (id(self.home), self.name)


def is_small_constant(value: Any) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict) and len(value) <= 100:
        parts = (*value, *value.values()) if isinstance(value, dict) else value
        return all(type(part) in ATOMS for part in parts)
    return type(value) in ATOMS and sys.getsizeof(value) < 4096


def bind(home: Any, name: str, label: str, watched: bool, value: Any, _end: None) -> Any:
    current_unpacker.get().receiver.bind(home, name, label, watched, value)
    return value


def by_token(token: int) -> Any:
    return current_unpacker.get().receiver.known[token]


def identity(value: Any) -> Any:
    return value


def nothing(*_: object) -> None:
    return None
