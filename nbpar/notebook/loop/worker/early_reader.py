"""A worker reads some elements of carried state early, and logs them for the kernel to confirm."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.messages import WorkerProgram
from nbpar.notebook.loop.tracking import early_reads
from nbpar.notebook.loop.tracking.digests import value_digest
from nbpar.notebook.loop.tracking.early_reads import MEMBERSHIP, EarlyRead
from nbpar.notebook.loop.tracking.objects import is_simple


@dataclass
class EarlyReads:
    """This makes a worker's early reads. It passes each to ``log``, and problems to ``stop``."""

    _program: WorkerProgram
    _namespace: dict[str, Any]
    _log: Callable[[EarlyRead], None]
    _stop: Callable[[CannotSplit], None]
    #: This gives, by container and key, the first iteration that is known to have asked for it.
    _first_asked: dict[tuple[str, Any], int] = field(default_factory=dict)
    #: The running iteration has asked for these.
    asked: set[tuple[str, Any]] = field(default_factory=set)

    def element(self, name: str, indexer: str, key: Any) -> Any:
        problem = f"it reads an element of `{name}` that the loop also sets"
        try:
            value = early_reads.element(self._namespace, name, indexer, key)
        except Exception:
            self._stop(CannotSplit(problem, name=name))
            raise
        if name in self._program.written_early and early_reads.can_go_stale(value):
            self._stop(
                CannotSplit(problem, f"Write to `{name}` at the end of the body.", name=name)
            )
        self._log(EarlyRead(name, indexer, key, value_digest(value)))
        return value

    def contains(self, name: str, key: Any, index: int) -> bool:
        """Predict ``key in name`` for an iteration. `analysis.membership` gives the rule."""
        if not is_simple((key,)) or (name, key) in self.asked:
            self._stop(
                CannotSplit(f"it asks what `{name}` holds, which the loop changes", name=name)
            )
            return True
        self.asked.add((name, key))
        first = self._first_asked[name, key] = min(index, self._first_asked.get((name, key), index))
        found = first < index or key in self._namespace[name]
        self._log(EarlyRead(name, MEMBERSHIP, key, value_digest(found)))
        return found


class EarlyReader:
    """This stands for ``a`` in ``a[i]``, ``a.column`` or ``key in a``, where the kernel has ``a``."""

    def __init__(self, reads: EarlyReads, name: str, indexer: str, index: int) -> None:
        self.__reads, self.__name, self.__indexer, self.__index = reads, name, indexer, index

    def __getitem__(self, key: Any) -> Any:
        return self.__reads.element(self.__name, self.__indexer, key)

    __getattr__ = __getitem__

    def __contains__(self, key: Any) -> bool:
        return self.__reads.contains(self.__name, key, self.__index)
