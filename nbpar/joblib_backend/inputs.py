"""These functions look at the input of a `Parallel` call, without advancing it."""

import dis
import gc
import itertools
import math
import operator
from collections.abc import Iterator
from types import CodeType, GeneratorType
from typing import Any

from nbpar.runtime.run.input_survey import inner_iterators
from nbpar.transfer.code.code_names import is_users_file, is_users_module

#: No more than this many iterators inside each other are looked at.
_DEPTH = 8


def may_change_arguments(tasks: Iterator[Any] | None, depth: int = _DEPTH) -> bool:
    """Return whether reading more tasks may change an argument of the earlier ones in place.

    Only the user's own code counts. A library's generator was written for loky, which also reads
    each large array only once.
    """
    kind = type(tasks)
    if not depth or kind in (map, filter, itertools.starmap) or is_users_module(kind.__module__):
        return True
    code = tasks.gi_code if isinstance(tasks, GeneratorType) else None
    if code and is_users_file(code.co_filename) and not _only_picks_arguments(code):
        return True
    return any(may_change_arguments(inner, depth - 1) for inner in inner_iterators(tasks))


def _only_picks_arguments(code: CodeType) -> bool:
    """Return whether this is a generator expression that calls nothing but ``delayed(f)(...)``."""
    steps = (step.opname for step in dis.get_instructions(code))
    calls = sum(step.startswith("CALL") and "INTRINSIC" not in step for step in steps)
    return code.co_name == "<genexpr>" and calls == (2 if "delayed" in code.co_names else 0)


def count(tasks: Any) -> int | None:
    """Return the number of tasks that are left in an input, if that can be seen.

    joblib reads only a few tasks ahead, so without this the widget would have no total.
    """
    kind = type(tasks)
    if kind is GeneratorType:
        steps = [step.opname for step in dis.get_instructions(tasks.gi_code)]
        has_one_for_each = steps.count("FOR_ITER") == 1 and not any("IF" in s for s in steps)
        # A generator expression keeps what it loops over under this name.
        source = tasks.gi_frame and tasks.gi_frame.f_locals.get(".0")
        return count(source) if has_one_for_each else None
    if kind in (enumerate, zip):
        counts: list[Any] = [count(inner) for inner in inner_iterators(tasks)]
        return None if None in counts else min(counts, default=None)
    if kind is itertools.product:
        # A search has one. It holds a tuple of its inputs, and once it has begun a second tuple.
        held = [part for part in gc.get_referents(tasks) if type(part) is tuple]
        return math.prod(map(len, held[0])) if len(held) == 1 else None
    try:
        return operator.length_hint(tasks) or None if kind.__module__ == "builtins" else None
    except OverflowError:  # A range can be too long for that.
        return None
