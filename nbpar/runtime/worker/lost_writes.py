"""This module warns when a call changes its copies of the notebook's objects.

`transfer.baseline.Baseline` finds the changes. A map or a cell takes one baseline for the whole
run, and the kernel warns at its end. A pool or an executor has no such end, so it checks single
calls, and warns from the worker.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any

from nbpar.errors import warn
from nbpar.transfer.baseline import Baseline
from nbpar.transfer.receiver import Receiver

ITEMS_WARNING = "The function changed its items, which were copies; the notebook's did not change. Return them instead."
_REMEDY = "Return the values from the function instead, or write to an array from nbpar.share."
#: Checking calls may take this share of a worker's time, and this many seconds for one call.
_TIME_SHARE = 0.02
_SECONDS_AT_ONCE = 0.03


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def variables_warning(names: Iterable[str], remedy: str = _REMEDY) -> str:
    return f"The workers changed their copies of {quoted(names)}; the notebook's did not change. {remedy}"


class CallChecker:
    """This checks the first call of each function, and later calls as time allows."""

    def __init__(self, exempt: set[str]) -> None:
        #: The names that get no warning, or no further one.
        self._exempt = exempt
        self._checked: set[str] = set()
        self._due = 0.0

    def is_due(self, name: str) -> bool:
        return name not in self._checked or time.monotonic() >= self._due

    def call(self, name: str, received: Receiver, call: Callable[[], Any], *, many: bool) -> Any:
        """Return ``call()``, and check what was ``received``. ``many`` says it returns a list."""
        self._checked.add(name)
        began = time.monotonic()
        baseline = Baseline(received, _SECONDS_AT_ONCE)
        called = time.monotonic()
        result = call()
        returned = time.monotonic()
        mutated, rebound = baseline.changed()
        spent = called - began + time.monotonic() - returned
        self._due = max(self._due, began - _SECONDS_AT_ONCE / _TIME_SHARE) + spent / _TIME_SHARE

        lost = (mutated | rebound) - self._exempt
        # A function that returns something is free to use up its arguments.
        if any(value is not None for value in (result if many else [result])):
            lost -= {binding.label for binding in received.watched if binding.home is None}
        if lost:
            self._exempt |= lost
            # Unnamed arguments share one text, or each call's would have a warning of its own.
            named = {label for label in lost if not label.startswith("args[")}
            warn(variables_warning(named) if named else ITEMS_WARNING)
        return result
