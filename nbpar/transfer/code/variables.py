"""Named values in a pickle. Each is bound where it belongs as soon as it is rebuilt."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbpar.transfer.objects.type_checks import ATOMS as ATOMS
from nbpar.transfer.payload import current_unpacker


class Notebook:
    """Stands for the receiver's main namespace."""

    def __reduce__(self) -> Any:
        return _notebook, ()


NOTEBOOK = Notebook()


def _notebook() -> Any:
    return current_unpacker.get().receiver.namespace


@dataclass(slots=True, eq=False)
class Variable:
    #: What the user calls it, such as ``dataset`` or ``config.LR``.
    label: str
    value: Any
    #: A namespace, module or class that gets the value as ``name``. None only labels it.
    home: Any = None
    name: str = ""
    #: Left out if it cannot be pickled, because the code may not need it.
    optional: bool = False
    #: Whether a change to it in a worker is worth a warning.
    watched: bool = True

    @property
    def key(self) -> tuple[int, str]:
        return (id(self.value), self.label) if self.home is None else (id(self.home), self.name)


def bind(home: Any, name: str, label: str, watched: bool, value: Any, _end: None) -> Any:
    current_unpacker.get().receiver.bind(home, name, label, watched, value)
    return value


def known(token: int) -> Any:
    return current_unpacker.get().receiver.known[token]


def same(value: Any) -> Any:
    return value


def nothing(*_: object) -> None:
    return None
