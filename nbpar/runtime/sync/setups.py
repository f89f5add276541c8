"""A set-up is code that the user wants run in the notebook, and once in every worker.

The code is pickled with the variables that it reads before the notebook runs it, so a worker that
starts much later begins from the same values. The variables that it assigns are each process's
own. They are not sent, unless the notebook changes them afterwards.
"""

import ast
import contextlib
import dis
import functools
import inspect
import os
import textwrap
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

from nbpar.adapters.cloudpickle_internals import is_importable
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.transfer.code import class_ids, own_variables
from nbpar.transfer.code.code_names import names_in, nested
from nbpar.transfer.mutations import BUDGET, full_digest
from nbpar.transfer.objects.members import closure_of
from nbpar.transfer.objects.type_checks import ATOMS, is_code
from nbpar.transfer.payload import Payload
from nbpar.transfer.sender import Sender
from .libraries.tracker import TRACKER

#: This is a function of no arguments, or the code of a cell.
Action = Callable[[], object] | CodeType


@dataclass(eq=False)
class Setup:
    """This is the kernel's record of one set-up."""

    #: A later set-up with the same identity replaces this one.
    identity: object
    #: This is what `%nbpar status` and errors call it.
    title: str
    source: str
    payload: Payload
    key: str = field(default_factory=lambda: os.urandom(8).hex())
    #: By name, whether a variable that it assigned still has the value that it was given.
    checks: dict[str, Callable[[object], bool]] = field(default_factory=dict)
    #: The functions that it defined read these variables, so every run gets their current values.
    reads: set[str] = field(default_factory=set)
    #: These are the plain values that it started from, by which a store tells set-ups apart.
    inputs: dict[object, object] = field(default_factory=dict)


class Setups:
    """This is the list of set-ups, in the order in which a worker runs them."""

    def __init__(self) -> None:
        self.entries: list[Setup] = []

    def add(
        self,
        action: Action,
        namespace: dict[str, Any],
        identity: object,
        title: str,
        source: str,
        reads: Iterable[str] = (),
    ) -> Setup | None:
        """Run ``action`` now, and record it if that succeeds. Return the set-up that it replaces.

        ``reads`` are the variables that a cell may read before it assigns them.
        """
        entries = self.entries
        at = next((i for i, old in enumerate(entries) if old.identity == identity), len(entries))
        try:
            self._keep(entries[:at])  # A worker will have run only these by then.
            new = Setup(identity, title, source, _pickled(action, namespace, title, reads))
            new.inputs = _plain_inputs(action, namespace, reads)
            with TRACKER.setting_up():
                assigned = run(action, namespace, new.key)
            new.checks = {n: _check(v) for n, v in assigned.items() if not _is_sent(v)}
            code = action if isinstance(action, CodeType) else getattr(action, "__code__", None)
            for part in list(nested(code))[1:] if code else ():
                new.reads.update(names_in(part).reads)
            old, entries = entries[at : at + 1], [*entries[:at], new, *entries[at + 1 :]]
        finally:
            self._keep(entries)
        return old[0] if old else None

    def add_function(self, function: Any, namespace: dict[str, Any]) -> bool:
        """Do as `add` does for a function, and return whether it replaces one."""
        inner = function.func if isinstance(function, functools.partial) else function
        name, source = getattr(inner, "__qualname__", type(inner).__name__), ""
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(inner))))
        # Lambdas have no names, so one replaces another that uses the same names.
        names = names_in(inner.__code__).mentioned if name.endswith("<lambda>") else None
        identity = getattr(inner, "__module__", None), name, names
        return bool(
            self.add(function, namespace, identity, f"the set-up function `{name}`", source)
        )

    def clear(self) -> None:
        self._keep([])
        TRACKER.forget_set_ups()

    def _keep(self, entries: list[Setup]) -> None:
        self.entries = entries
        own_variables.CHECKS.clear()
        for setup in entries:
            own_variables.CHECKS.update(setup.checks)
        TRACKER.set_up_sources = [setup.source for setup in entries]

    def reads(self) -> list[str]:
        return sorted({name for setup in self.entries for name in setup.reads})


def _pickled(
    action: Action, namespace: dict[str, Any], title: str, reads: Iterable[str]
) -> Payload:
    TRACKER.update()
    sender = Sender(namespace, SEGMENT_CACHE)
    sender.keeps_identity = False
    if isinstance(action, CodeType):
        sender.files.add(action.co_filename)
        sender.modules.add_names(names_in(action).mentioned, direct=True)
    sender.define((sender.variables(reads), title, action))
    payload = sender.definitions[0]
    payload.keep = payload.keep, sender.known
    return payload


def _plain_inputs(action: Any, namespace: dict[str, Any], reads: Iterable[str]) -> dict[Any, Any]:
    """Return the numbers, texts and paths among a set-up's arguments and the variables it reads."""
    found: dict[Any, Any] = {name: namespace[name] for name in sorted(reads) if name in namespace}
    if isinstance(action, functools.partial):
        found, action = dict(enumerate(action.args)) | action.keywords, action.func
    if isinstance(action, FunctionType):
        code, scope = action.__code__, action.__globals__
        stored = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_GLOBAL"}
        found |= {n: scope[n] for n in names_in(code).reads if n in scope and n not in stored}
        found |= closure_of(action)
    return {n: v for n, v in found.items() if type(v) in ATOMS or isinstance(v, PurePath)}


def run(action: Action, namespace: dict[str, Any], key: str) -> dict[str, Any]:
    """Run a set-up in this process, and return the variables that it assigned."""
    before = dict(namespace)
    if isinstance(action, CodeType):
        exec(action, namespace)
    else:
        action()
    now = list(namespace.items())
    assigned = {n: v for n, v in now if before.get(n, before) is not v and n[:2] != "__"}
    for name, value in assigned.items():
        # Each process has made the class, and all must take it for the same one.
        if issubclass(type(value), type) and (value.__module__, value.__name__) == (
            "__main__",
            name,
        ):
            class_ids.register_class(f"{key}:{name}", value, copy=False)
    return assigned


def _is_sent(value: object) -> bool:
    """Return whether a value is code, which must bring its modules and globals with it.

    A function that a library has wrapped is not sent, since the library may have it in a table.
    """
    if type(value) is FunctionType and value.__globals__.get("__name__") != "__main__":
        return is_importable(value)
    return is_code(value)


def _check(value: object) -> Callable[[object], bool]:
    """Return a test for this very value, unchanged. A large one is taken to stay unchanged."""
    began = time.perf_counter()
    digest = full_digest(value)
    is_quick = time.perf_counter() - began < BUDGET
    return functools.partial(_is_unchanged, value, digest if is_quick else None)


def _is_unchanged(original: object, digest: object, value: object) -> bool:
    return value is original and (digest is None or full_digest(value) in (digest, None))


SETUPS = Setups()
