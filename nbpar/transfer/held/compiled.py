"""This module lets a worker go on using a function that a library such as JAX has compiled.

The function is sent as usual, with a key. If the worker has one of that key from an earlier run, it
uses that in place of the new one. A compiler builds the values that a function reads into its
output, so the key covers them all.
"""

import ast
import copyreg
import dis
import functools
import hashlib
import math
import os
from types import CodeType
from typing import Any

from nbpar.system.address import borrow
from nbpar.transfer.code import statements
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.reducers import wrappers
from nbpar.transfer.reducers.base import Discard
from .offers import OFFERS

#: A function that reads more bytes than this is not held, as comparing them would take too long.
_MOST_BYTES = 32 << 20


class DigestSink(Discard):
    """This sink makes a digest of a pickle, and of the arrays beside it."""

    #: A sink that has a deadline is given a checksum of the data on a GPU.
    deadline = math.inf

    def __init__(self) -> None:
        super().__init__()
        self._hash = hashlib.sha256()

    def write(self, data: Any) -> None:
        super().write(data)
        if self.size > _MOST_BYTES:
            raise OverflowError
        self._hash.update(data)

    def digest(self, pickler: Pickler, value: Any) -> str | None:
        """Return the digest of a value, or None if it is large or has state that cannot be read."""
        if not pickler.survey(value) or pickler.generators or pickler.handles:
            return None
        if sum(view.span for view in pickler.views) > _MOST_BYTES:
            return None
        for view in pickler.views:
            self._hash.update(borrow(view.low, view.span))
        return self._hash.hexdigest()


def only_written_by(wrapper: Any) -> list[str]:
    """Return the globals that a function changes and never reads, as with ``traces.append(1)``."""
    inner = wrappers.wrapped_by(wrapper)
    statement = inner and statements.defining(inner.__globals__, inner)
    nodes, written = list(ast.walk(statement.node)) if statement else [], set[ast.AST]()
    for node in nodes:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            part: ast.AST = getattr(node.value.func, "value", node)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            part = node
        else:
            continue
        while isinstance(part, (ast.Attribute, ast.Subscript)):
            part = part.value
        written.add(part)
    names = [node for node in nodes if isinstance(node, ast.Name)]
    return sorted({n.id for n in names} - {n.id for n in names if n not in written})


@functools.lru_cache(maxsize=256)
def assigned_by(code: CodeType) -> frozenset[str]:
    """Return the globals that a function or a cell assigns."""
    steps = dis.get_instructions(code)
    return frozenset(s.argval for s in steps if s.opname in ("STORE_GLOBAL", "STORE_NAME"))


class _Reduced:
    """This is pickled as the reduction that it was given."""

    def __init__(self, reduction: tuple[Any, ...]) -> None:
        # pickle allows copyreg's function only for an object of the class that it makes.
        is_new = reduction[0] is vars(copyreg)["__newobj__"]
        self._reduction = (_new, *reduction[1:]) if is_new else reduction

    def __reduce__(self) -> Any:
        return self._reduction


def _new(kind: Any, *args: Any) -> Any:
    return kind.__new__(kind, *args)


def with_key(wrapper: Any, reduction: Any, digest: str, written: list[str]) -> Any:
    """Return a compiled function's reduction, changed so that a worker may use one that it holds."""
    usual = wrapper.__reduce_ex__(5) if reduction is NotImplemented else reduction
    try:
        # Defining a function again is how a user has it compiled again, so each has its own keys.
        own = OFFERS.compiled.get(wrapper, "").partition("/")[0] or os.urandom(8).hex()
        OFFERS.compiled[wrapper] = key = f"{own}/{digest}"
    except TypeError:  # It has no hash, or no weak references.
        return usual
    if isinstance(usual, str):
        return usual
    return _reuse, (key, written, _Reduced(usual))


def _reuse(key: str, written: list[str], new: Any) -> Any:
    return OFFERS.reuse(key, written, new)
