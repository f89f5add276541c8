"""This module keeps a worker's globals up to date with the standalone messages that it gets."""

import sys
from typing import Any

from .code.code_names import users_file
from .mutations import quick_digest
from .objects.type_checks import is_code
from .receiver import Receiver


class WorkerGlobals:
    """This is a worker's namespace, which messages from the process that started it can refresh."""

    def __init__(self, receiver: Receiver, starter: int) -> None:
        self.receiver, self.starter = receiver, starter
        #: By home and name, this has the value that the worker was given, and its digest then.
        self._given: dict[int, dict[str, tuple[Any, bytes | None]]] = {}

    def remember(self) -> None:
        """Note what the run began with, before the user's code can change any of it."""
        for module in filter(users_file, list(sys.modules.values())):
            self._given_to(module)
        for home, name, value in self.receiver.bound:
            self._given_to(home)[name] = value, _digest(value)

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
            self.receiver.assign(home, name, value)
        return given[name][0]


def _digest(value: Any) -> bytes | None:
    return None if is_code(value) else quick_digest(value)
