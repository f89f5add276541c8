"""This module notices some of the changes that the notebook makes after it has pinned an object.

It runs in every call that uses the pin, so it looks only at what can be read in a moment: all of a
small object, and a sample of a large one.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

from nbpar.transfer.mutations import Record

#: This is what a getter returns once its object is gone.
GONE = object()
#: A container is sampled if it is longer than this, and a record may take this many seconds.
_SAMPLE, _RECORD_SECONDS = 1000, 0.05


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


class ChangeWatch:
    """This compares what ``getter`` returns with what it returned at first."""

    def __init__(self, getter: Callable[[], Any]) -> None:
        self._getter = getter
        self._record = Record([_sample_of(getter())], self._deadline(), samples_arrays=True)

    @staticmethod
    def _deadline() -> float:
        return time.perf_counter() + _RECORD_SECONDS

    def has_changed(self) -> bool:
        value = self._getter()
        return value is not GONE and self._record.differs([_sample_of(value)], self._deadline())
