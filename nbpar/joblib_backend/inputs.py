"""These functions look at the input of a `Parallel` call, without advancing it."""

import dis
import gc
import itertools
import math
import operator
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from nbpar.transfer.code.code_names import is_users_file, is_users_module

#: No more than this many iterators inside each other are looked at.
_DEPTH = 8


def _inner_iterators(iterator: Any) -> list[Any]:
    held = gc.get_referents(iterator)
    if isinstance(iterator, GeneratorType):
        held += gc.get_referents(iterator.gi_frame)  # Python 3.10 keeps the variables there.
    elif isinstance(iterator, zip | map):
        held += gc.get_referents(*(part for part in held if type(part) is tuple))
    return [part for part in held if issubclass(type(part), Iterator)]


def may_change_arguments(tasks: Iterator[Any] | None, depth: int = _DEPTH) -> bool:
    """Return whether reading more tasks may change an argument of the earlier ones in place.

    The input is nearly always a generator expression, which only picks the arguments, or a library's
    generator, which was written for loky. loky too reads each large array only once. So only the
    user's own generator functions and iterators count. The hole is a generator expression that
    calls a function for such a side effect.
    """
    if not depth or is_users_module(type(tasks).__module__):
        return True
    if isinstance(tasks, GeneratorType):
        code = tasks.gi_code
        if code.co_name != "<genexpr>" and is_users_file(code.co_filename):
            return True
    return any(may_change_arguments(inner, depth - 1) for inner in _inner_iterators(tasks))


def count(tasks: Any) -> int | None:
    """Return the number of tasks in an input that has not been read, if that can be seen.

    joblib reads only a few tasks ahead, so without this the widget would have no total.
    """
    kind = type(tasks)
    if kind is GeneratorType:
        steps = [step.opname for step in dis.get_instructions(tasks.gi_code)]
        has_one_for_each = steps.count("FOR_ITER") == 1 and not any("_IF_" in s for s in steps)
        # A generator expression keeps what it loops over under this name.
        source = tasks.gi_frame and tasks.gi_frame.f_locals.get(".0")
        return count(source) if has_one_for_each else None
    if kind in (enumerate, zip):
        counts: list[Any] = [count(inner) for inner in _inner_iterators(tasks)]
        return None if None in counts else min(counts, default=None)
    if kind is itertools.product:  # A search has one. It holds a tuple of its inputs, as tuples.
        held = [part for part in gc.get_referents(tasks) if type(part) is tuple]
        return math.prod(map(len, held[0])) if len(held) == 1 else None
    try:
        return operator.length_hint(tasks) or None if kind.__module__ == "builtins" else None
    except OverflowError:  # A range can be too long for that.
        return None
