"""This module deals with what a run leaves in a worker's process, apart from its variables.

Figures and loggers are put back. A worker that has lost a standard stream, or in which a library
has made its one instance of a class, is reported as changed, and the kernel replaces it. What an
import does is no leftover, since every process that uses the module has it too.
"""

import contextlib
import logging
import operator
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

from nbpar.runtime.sync.libraries.paths import is_a, is_standard, members
from nbpar.runtime.sync.libraries.watch import Watch

#: Classes keep their one instance, or the state that their instances share, under these names. They
#: are a convention, and no one library's.
_SINGLETONS = frozenset(
    f"_{word}" for word in ("instance", "instances", "shared_state", "singleton", "singletons")
)


_read_logger = operator.attrgetter("level", "disabled", "propagate", "handlers", "filters")
_NEW_LOGGER: tuple[Any, ...] = logging.NOTSET, False, True, [], []


def _all_loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [log for log in known if isinstance(log, logging.Logger)]


def _loggers() -> dict[logging.Logger, tuple[Any, ...]]:
    """Return a copy of each logger's state."""
    return {
        log: (*_read_logger(log)[:3], log.handlers[:], log.filters[:]) for log in _all_loggers()
    }


def _streams() -> list[tuple[int, int] | None]:
    found: list[tuple[int, int] | None] = []
    for descriptor in (0, 1, 2):
        try:
            found.append(((status := os.fstat(descriptor)).st_dev, status.st_ino))
        except OSError:
            found.append(None)
    return found


class Leftovers:
    """This knows the state of a worker that has imported its modules and run nothing."""

    def __init__(self) -> None:
        self._streams = _streams()
        self._loggers = _loggers()
        self._last_cleared: object = None
        self._singletons = Watch()
        self._has_made_singleton = False

    @contextlib.contextmanager
    def accepting(self, imported: Collection[str] = ()) -> Iterator[list[logging.Logger]]:
        """Take what the block does, as an import or a set-up, to be part of the clean state.

        By the end of the block, ``imported`` has the names of the modules that it has imported.
        After it, the list that this yields has the loggers that it made or changed.
        """
        loggers, changed = _loggers(), list[logging.Logger]()
        self._has_made_singleton |= self._singletons.has_changed()
        try:
            yield changed
        finally:
            now = _loggers()
            changed += (log for log in now if now[log] != loggers.get(log))
            self._loggers |= {log: now[log] for log in changed}
            for name in list(imported):
                if is_a(module := sys.modules.get(name), ModuleType) and not is_standard(name):
                    self._watch_singletons(name, module)
            self._singletons.start()

    def _watch_singletons(self, module_name: str, module: Any) -> None:
        for value in list(members(module).values()):
            if is_a(value, type) and not _SINGLETONS.isdisjoint(held := vars(value)):
                for name in (
                    _SINGLETONS.intersection(held) if held.get("__module__") == module_name else ()
                ):
                    self._singletons.add_reader(lambda held=held, name=name: (held.get(name),))  # type: ignore[misc]
                    if type(held[name]) is dict:
                        self._singletons.add_members(held[name])

    def is_clean(self) -> bool:
        """Return whether `clear` is enough to make the worker as good as new."""
        has_singleton = self._has_made_singleton or self._singletons.has_changed()
        return not has_singleton and _streams() == self._streams

    def clear(self, levels: Mapping[str, tuple[int, bool]]) -> None:
        """Close the figures, and put the loggers back. Some have the kernel's ``levels``."""
        if plt := sys.modules.get("matplotlib.pyplot"):
            plt.close("all")
        if (levels, list(map(_read_logger, _all_loggers()))) == self._last_cleared:
            return
        for log in _all_loggers():
            level, log.disabled, log.propagate, handlers, filters = self._loggers.get(
                log, _NEW_LOGGER
            )
            for handler in set(log.handlers) - set(handlers):
                with contextlib.suppress(Exception):
                    handler.close()
            log.handlers[:], log.filters[:] = handlers, filters
            if log.level != (level := levels.get(log.name, (level,))[0]):
                log.setLevel(level)
        self._last_cleared = levels, list(_loggers().values())
