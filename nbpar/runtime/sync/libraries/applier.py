"""This module is the worker's side. It gives each imported package the kernel's state."""

import contextlib
import importlib
import pickle
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from nbpar.errors import TransferError
from nbpar.runtime.common.protocol import Need
from nbpar.runtime.common.quiet import quietly
from nbpar.runtime.sync import requests
from .description import label
from .edits import EditPlan, Values
from .places import Undo
from .snapshot import Description
from .tracker import LibraryState

#: This is a snapshot's key, and one of its packages.
_Part = tuple[str, str]


@dataclass
class _Applied:
    """This records how to take one part of a snapshot out of the worker again."""

    description: Description
    undo: list[Undo] = field(default_factory=list)
    #: Values that hold the notebook's functions or classes are good for one run only.
    lasts: bool = True


class LibraryApplier:
    """This applies the kernel's snapshots, and leaves them in place while they stay the same."""

    def __init__(self) -> None:
        self._applied: dict[_Part, _Applied] = {}
        self._descriptions: dict[_Part, Description] = {}
        self._waiting: list[_Part] = []
        self._plugins: list[tuple[str, str]] = []
        #: A part of each of these packages is being applied.
        self._in_progress: set[str] = set()

    def undo_all_but(self, parts: Iterable[_Part]) -> None:
        """Take out what the kernel no longer has, so that a setting that is changed back is too."""
        kept = set(parts)
        for part in reversed([part for part in self._applied if part not in kept]):
            _undo(self._applied.pop(part))

    def begin_run(self, state: LibraryState) -> None:
        self._descriptions = {p: d for p, d in self._descriptions.items() if p in state.snapshots}
        self._waiting = [part for part in state.snapshots if part not in self._applied]
        self._plugins = [plugin for plugin in state.plugins if plugin[0] not in sys.modules]
        self.catch_up(sys.modules)

    def end_run(self) -> None:
        self._waiting, self._plugins = [], []
        self.undo_all_but(part for part, applied in self._applied.items() if applied.lasts)

    def catch_up(self, imported: Container[str]) -> None:
        """Do what is due for these newly imported packages. This may import further ones."""
        while due := _take_due(self._plugins, imported):
            with contextlib.suppress(Exception), quietly():  # A host may not have the module.
                importlib.import_module(due[0])
        # Applying a part may import more of its package. The next part must still come after it.
        while due := _take_due(self._waiting, imported, but=self._in_progress):
            self._in_progress.add(due[1])
            try:
                self._apply(due)
            finally:
                self._in_progress.discard(due[1])

    def _apply(self, part: _Part) -> None:
        if part not in self._descriptions:
            if not (answer := requests.ask(Need.DESCRIPTION, *part)):
                return
            self._descriptions[part] = pickle.loads(answer.body)
        applied = self._applied[part] = _Applied(self._descriptions[part])
        try:
            with quietly():
                self._edit(part[0], applied)
        except Exception as error:
            _undo(applied)  # Half of a table, with a flag that says it is full, is worse than none.
            requests.ask(Need.WARNING, part[0], _reason(error))
        else:
            # Another statement's snapshot may have held the same registry.
            edited = (other[1] for other, done in list(self._applied.items()) if done.undo)
            is_missing = applied.description.registers and part[1] not in edited
            if is_missing or (applied.description.may_be_hidden and not applied.undo):
                requests.ask(Need.WARNING, part[0], "")

    def _edit(self, key: str, applied: _Applied) -> None:
        description, plan = applied.description, EditPlan()
        for place, node in description.entries:
            if plan.add(place, node) and place in description.native_flags:
                raise TransferError("it sets up compiled code")
        if not plan.edits:
            return
        values: Values = {}
        if plan.needed:
            applied.lasts = False
            numbers = sorted({node.number for node in plan.needed})
            values, may_go_stale = requests.fetch(Need.VALUES, key, numbers)
            applied.lasts = not may_go_stale
        for node in plan.needed:
            # A function that has taken another's name and place travels as that name.
            if node.label.startswith("def ") and label(values[node.number][1]) != node.label:
                raise TransferError("it replaces a function that can only be sent by its name")
        applied.undo += (edit(values) for edit in plan.edits)
        _clear_caches(description)


def _take_due(
    waiting: list[tuple[str, str]], imported: Container[str], but: Container[str] = ()
) -> tuple[str, str] | None:
    """Remove and return the first entry whose package is imported. Any thread may call this."""
    for entry in list(waiting):
        if entry[1] in imported and entry[1] in sys.modules and entry[1] not in but:
            with contextlib.suppress(ValueError):
                waiting.remove(entry)
                return entry
    return None


def _undo(applied: _Applied) -> None:
    if applied.undo:
        with quietly():
            while applied.undo:
                applied.undo.pop()()
            _clear_caches(applied.description)


def _clear_caches(description: Description) -> None:
    for path in description.caches:
        with contextlib.suppress(AttributeError, LookupError):  # It has not been made here yet.
            cache = path.follow()
            (getattr(cache, "cache_clear", None) or cache.clear)()


def _reason(error: Exception) -> str:
    if isinstance(error, TransferError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"copying it raised {type(error).__name__}: {first_line}".removesuffix(": ")
