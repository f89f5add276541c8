"""This module notices some of the changes that the notebook makes after it has pinned an object.

It runs in every call that uses the pin, so it looks only at what can be read in a moment: all of a
small object, and a sample of a large one.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

from nbpar.transfer.code.caches import CACHE_NAME
from nbpar.transfer.mutations import Record
from nbpar.transfer.objects.members import attributes_of
from nbpar.transfer.objects.type_checks import ATOMS, is_code

#: This is what a getter returns once its object is gone.
GONE = object()
#: A container is sampled if it is longer than this, and a record may take this many seconds.
_SAMPLE, _RECORD_SECONDS = 5000, 0.025
#: A comparison that takes longer than this is repeated only after this many times as long.
_QUICK_SECONDS, _PAUSE_FACTOR = 0.005, 20
#: An outline has at most this many parts, and only those of containers up to this length.
_MOST_PARTS, _SHORT = 200, 50


def _sample_of(value: Any) -> Any:
    kind = type(value)
    if not (kind.__module__ == "builtins" and isinstance(value, dict | list | tuple | set)):
        return value
    if isinstance(value, dict):
        ends = value.items(), reversed(value.items())
        return len(value), [list(itertools.islice(end, _SAMPLE // 2)) for end in ends]
    if isinstance(value, set):
        return len(value), list(itertools.islice(value, _SAMPLE))
    return len(value), list(value[:: len(value) // _SAMPLE + 1])


def _outline_of(value: Any) -> dict[tuple[Any, ...], Any]:
    """Return by path the numbers and strings near the top of a value, and its long containers' lengths.

    This shows the plainest changes to an object that is too large for a record.
    """
    found: dict[tuple[Any, ...], Any] = {}
    waiting: list[tuple[tuple[Any, ...], Any]] = [((), value)]
    for path, part in itertools.islice(waiting, _MOST_PARTS):
        base = next((k for k in (dict, list, tuple, set) if issubclass(type(part), k)), None)
        if type(part) in ATOMS:
            found[path] = len(part) if type(part) in (str, bytes) and len(part) > _SAMPLE else part
        elif base and (length := base.__len__(part)) > _SHORT:
            found[path] = length
        elif base in (dict, list, tuple):
            steps = dict.items(part) if base is dict else enumerate(base.__iter__(part))
            waiting += [((*path, step), member) for step, member in steps if type(step) in ATOMS]
        elif not base and not is_code(part):
            # A private attribute may be a cache or a counter, unless it is long from the start.
            waiting += [
                ((*path, name), member)
                for name, member in attributes_of(part).items()
                if not CACHE_NAME.search(name) and (name[:1] != "_" or _is_long(member))
            ]
    return {
        path: part for path, part in found.items() if part is not None and part == part
    }  # NaN differs from itself.


def _is_long(value: Any) -> bool:
    return type(value) in (dict, list, set) and len(value) > _SAMPLE


class ChangeWatch:
    """This compares what ``getter`` returns with what it returned at first."""

    def __init__(self, getter: Callable[[], Any]) -> None:
        self._getter = getter
        self._record = Record([_sample_of(getter())], self._deadline(), samples_arrays=True)
        self._outline, self._compare_at = _outline_of(getter()), 0.0

    @staticmethod
    def _deadline() -> float:
        return time.perf_counter() + _RECORD_SECONDS

    def has_changed(self) -> bool:
        if (value := self._getter()) is GONE:
            return False
        now = _outline_of(value)
        if any(now.get(path, before) != before for path, before in self._outline.items()):
            return True
        if (began := time.monotonic()) < self._compare_at:
            return False
        differs = self._record.differs([_sample_of(value)], self._deadline())
        spent = time.monotonic() - began
        self._compare_at = began + _PAUSE_FACTOR * spent * (spent > _QUICK_SECONDS)
        return differs
