"""This module recognises the iterators that cannot change an object between two items."""

import collections
import dis
import gc
import itertools
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from nbpar.transfer.objects.type_checks import loaded_classes

_SAMPLES: list[Any] = [[], (), range(0), range(2**64), "", "é", {0}, {}, {}.values(), {}.items()]
#: These only hand out objects that exist already, or numbers and text.
_READERS = {type(iter(sample)) for sample in [*_SAMPLES, collections.deque([0])]}
_READERS |= {type(reversed([])), itertools.repeat, itertools.count, itertools.product}
_READERS |= {itertools.combinations, itertools.permutations}
#: These run no code but that of the iterators which they hold.
_COMBINERS = zip, enumerate, itertools.islice, itertools.zip_longest, itertools.cycle
#: These instructions of a generator expression only put variables into containers.
_HARMLESS = (
    *("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST", "LOAD_SMALL_INT", "STORE_FAST"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "UNPACK_SEQUENCE"),
    *("FOR_ITER", "END_FOR", "JUMP", "YIELD_VALUE", "RESUME", "GEN_START", "RETURN_", "POP_"),
    *("COPY_FREE_VARS", "CALL_INTRINSIC_1", "RERAISE", "NOP", "GET_ITER"),
)


def may_refill(items: Iterator[object]) -> bool:
    """Return whether getting the next item may run code that changes the earlier ones."""
    if type(items) in _READERS:
        return False
    if type(items) in _COMBINERS:
        return any(map(may_refill, _iterators_in(items)))
    if (
        type(items).__name__ == "iterator"
    ):  # It indexes its object, as an array's and a Series's do.
        plain = loaded_classes("numpy", "ndarray")
        return not all(type(held) in plain for held in gc.get_referents(items))
    if type(items) is GeneratorType and items.gi_frame and items.gi_code.co_name == "<genexpr>":
        steps = [step.opname for step in dis.get_instructions(items.gi_code)]
        if steps.count("FOR_ITER") == 1 and all(step.startswith(_HARMLESS) for step in steps):
            source = items.gi_frame.f_locals.get(".0")
            return not isinstance(source, Iterator) or may_refill(source)
    return True


def _iterators_in(combiner: object) -> list[Iterator[object]]:
    held = gc.get_referents(combiner)
    held += [part for parts in held if type(parts) is tuple for part in parts]
    return [part for part in held if isinstance(part, Iterator)]
