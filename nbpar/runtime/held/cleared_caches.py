"""This module notices that the notebook may have cleared a compiler's caches.

A call such as `jax.clear_caches()` leaves no sign on a function, but the workers must then compile it
again too. So this looks for such a name in the cells, and in the notebook's functions that they
mention. A wrong guess costs only time.
"""

import re
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from nbpar.runtime.sync.libraries import history
from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.held.offers import OFFERS

_CLEARS_CACHE = re.compile(r"clear\w*cache", re.IGNORECASE)


def _leads_to_clearing(names: Iterable[str], namespace: dict[str, Any]) -> bool:
    waiting, seen = set(names), set[str]()
    while waiting:
        seen.add(name := waiting.pop())
        if _CLEARS_CACHE.search(name):
            return True
        if type(value := namespace.get(name)) is FunctionType:
            waiting |= names_in(value.__code__).mentioned - seen
    return False


class ClearedCaches:
    """This reads each cell that has run, or was still running, since the last run began."""

    def __init__(self) -> None:
        self._first_cell = 0

    def retire_compiled(self, namespace: dict[str, Any]) -> None:
        """Have the workers compile their functions again, if a cell may have asked for that."""
        cells = history.cells()[0]
        first, self._first_cell = self._first_cell, max(0, len(cells) - 1)
        if OFFERS.compiled:
            text = "\n".join(cells[min(first, self._first_cell) :])
            if _leads_to_clearing(re.findall(r"\w+", text), namespace):
                OFFERS.compiled.clear()


CLEARED_CACHES = ClearedCaches()
