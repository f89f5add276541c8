"""This module keeps a worker's globals up to date with the standalone messages that it gets."""

import sys
from collections.abc import Sequence
from typing import Any

from .code.code_names import users_file
from .identity.kept_values import Substitution, numbered_in, pair_up
from .mutations import quick_digest
from .objects.numbering import TableIndex
from .objects.type_checks import is_code
from .receiver import Receiver


class WorkerGlobals:
    """This is a worker's namespace, which messages from the process that started it can refresh."""

    def __init__(self, receiver: Receiver, starter: int) -> None:
        self.receiver, self.starter = receiver, starter
        #: By home and name, this has the value that the worker was given, and its digest then.
        self._given: dict[int, dict[str, tuple[Any, bytes | None]]] = {}
        #: By home and name, these are the objects that compare by identity in a value as given.
        self._objects: dict[tuple[int, str], list[Any]] = {}
        #: By its number, this is the latest message that many calls share, as it was opened.
        self.shared: dict[int, Any] = {}

    def remember(self) -> None:
        """Note what the run began with, before the user's code can change any of it."""
        for module in filter(users_file, list(sys.modules.values())):
            self._given_to(module)
        for home, name, value in self.receiver.bound:
            self._given_to(home)[name] = value, (digest := _digest(value))
            if digest and self.receiver.captured.tables:
                self._objects[id(home), name] = numbered_in(value)

    def _given_to(self, home: Any) -> dict[str, tuple[Any, bytes | None]]:
        if id(home) not in self._given:
            own = {} if isinstance(home, dict) else vars(home)
            self._given[id(home)] = {name: (value, None) for name, value in own.items()}
        return self._given[id(home)]

    def refresh(self, home: Any, name: str, value: Any) -> Any:
        """Take a value that the starter has changed, but keep what the worker set or filled.

        Returns the worker's copy of the starter's value, or None if the worker has set its own.
        """
        given, current = self._given_to(home), home if isinstance(home, dict) else vars(home)
        before, digest = given.get(name, (self, None))
        if name in current and current[name] is not before:
            return None
        if (now := _digest(value)) is None or now != digest:
            given[name] = value, now
            self._objects.pop((id(home), name), None)
            self.receiver.assign(home, name, value)
        return given[name][0]

    def given(self, home: Any, name: str) -> Any:
        """Return the worker's copy of the starter's value of a global."""
        return self._given_to(home)[name][0]

    def match_objects(
        self, refreshed: Sequence[tuple[Any, str, Any]], settled: TableIndex
    ) -> Substitution:
        """Make the globals of one message agree on their objects, and return how that was done.

        ``refreshed`` has the arguments of each `refresh`. The ``settled`` objects must stay in use.
        """
        found = {(id(home), name): (home, name, new) for home, name, new in refreshed}
        found = {key: entry for key, entry in found.items() if not is_code(entry[2])}
        kept = {key: self._objects[key] for key in found if self._objects.get(key)}
        lists = {
            key: numbered_in(new)
            for key, (home, name, new) in found.items()
            if kept or self._given_to(home)[name][1]
        }
        old_of, conflicting = pair_up({key: (lists[key], kept[key]) for key in kept}, settled)
        substitution = Substitution(old_of, settled)
        for key, objects in lists.items():
            home, name, new = found[key]
            given = self._given_to(home)
            if key in conflicting or given[name][0] is new:
                if any(id(obj) in old_of for obj in objects):
                    new = substitution.apply_safely(new)
                given[name] = new, given[name][1]
                self.receiver.assign(home, name, new)
                if given[name][1]:
                    self._objects[key] = [old_of.get(id(obj), obj) for obj in objects]
        return substitution


def _digest(value: Any) -> bytes | None:
    return None if is_code(value) else quick_digest(value)
