"""This module captures the state of the kernel's process, and applies it in a worker."""

import itertools
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Container
from typing import Any, NamedTuple

from nbpar.adapters import stdlib_internals
from nbpar.runtime import handles
from nbpar.runtime.gpus import spreading
from nbpar.system.folders import WorkingFolder
from . import environment, thread_limits
from .libraries import known
from .libraries.tracker import LibraryState

_PLAIN_LOGGERS = logging.Logger, logging.RootLogger


class ProcessState(NamedTuple):
    """This is what the user's code may depend on, apart from its variables."""

    #: The working folder, or None if it was deleted.
    cwd: str | None
    #: This is None for another host, which keeps its own.
    umask: int | None
    path: list[str]
    argv: list[str]
    environ: dict[str, str]
    recursion_limit: int
    filters: list[tuple[Any, ...]]
    #: By name, each logger's level, and whether a library made it with a class of its own.
    log_levels: dict[str, tuple[int, bool]]
    log_disabled: int
    level_names: dict[int, str]
    #: Whether the kernel's root logger has a handler.
    root_logs: bool
    #: By module name, the settings in `known.LIBRARIES`, and the file of each of the user's modules.
    libraries: dict[str, bytes]
    locations: dict[str, str]
    #: The tokens of the `per_worker` handles that the notebook still has.
    handles: list[str]
    #: What else the user has set up in libraries, and the keys of the set-ups.
    library_state: LibraryState
    setups: list[str]
    #: By module name, the numbers of threads that the user has set.
    thread_counts: dict[str, int]


def _umask() -> int:
    """Return the umask, which can be read only by setting it and setting it back."""
    # Both calls are made from C, so no interrupt and no other Python code can come between them.
    to_restore, to_return = itertools.tee(map(os.umask, [0o077]))
    return next(zip(map(os.umask, to_restore), to_return, strict=False))[1]


def capture(locations: dict[str, str], library_state: LibraryState, setups: list[str]) -> bytes:
    """Return this process's `ProcessState`, pickled."""
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = None
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    state = ProcessState(
        cwd,
        _umask(),
        [entry for entry in sys.path if isinstance(entry, str)],
        list(map(str, sys.argv)),
        thread_limits.without_supplied(environment.current().variables),
        sys.getrecursionlimit(),
        [
            (a, m, (c.__module__, c.__qualname__), w, n)
            for a, m, c, w, n in warnings.filters
            if isinstance(c, type)
        ],
        {
            log.name: (log.level, type(log) not in _PLAIN_LOGGERS)
            for log in loggers
            if isinstance(log, logging.Logger) and log.level
        },
        logging.root.manager.disable,
        stdlib_internals.log_level_names(),
        bool(logging.root.handlers),
        known.read_all(),
        locations,
        handles.tokens_in_use(),
        library_state,
        setups,
        thread_limits.chosen_counts(),
    )
    return pickle.dumps(state, 5)


class _NamedCategory(type):
    """This matches a warning class by name. Importing each filter's library would be slow."""

    def __subclasscheck__(cls, other: type) -> bool:
        name = cls.__module__, cls.__qualname__
        return any((base.__module__, base.__qualname__) == name for base in other.__mro__)


class ProcessStateApplier:
    """This gives a worker the kernel's state, which also undoes what the last run changed of it."""

    def __init__(self) -> None:
        self.folder = WorkingFolder()
        self.threads = thread_limits.ThreadLimits()
        self._libraries: dict[str, bytes] = {}
        self._initial: dict[str, bytes] = {}
        self._categories: dict[tuple[str, str], type] = {}
        self.levels: dict[str, tuple[int, bool]] = {}

    def apply(self, state: ProcessState, threads: int) -> None:
        self.folder.enter(state.cwd)
        if state.umask is not None:
            os.umask(state.umask)
        sys.path[:], sys.argv[:] = state.path, state.argv
        sys.setrecursionlimit(state.recursion_limit)
        environment.adopt(environment.for_worker(state.environ, threads))
        for name in self.levels.keys() - state.log_levels.keys():
            if isinstance(logger := logging.root.manager.loggerDict.get(name), logging.Logger):
                logger.setLevel(logging.NOTSET)
        self.levels = {"root": (logging.NOTSET, False), **state.log_levels}
        self.set_log_levels()
        if logging.root.manager.disable != state.log_disabled:
            logging.disable(state.log_disabled)
        for level, name in state.level_names.items() - stdlib_internals.log_level_names().items():
            logging.addLevelName(level, name)
        self._libraries = state.libraries
        self.threads.begin_run(state.environ, threads, state.thread_counts)
        for library in known.LIBRARIES:
            if library in sys.modules:
                self.set_up(library)
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters += [(a, m, self._category(c), w, n) for a, m, c, w, n in state.filters]
        handles.close_all_but(state.handles)

    def set_up(self, library: str) -> None:
        """Give an imported library the kernel's settings, or else those that it started with."""
        if library == "torch":
            spreading.order_gpus()
        if library not in self._initial:
            self._initial[library] = known.read(library)
        known.write(library, self._libraries.get(library, self._initial[library]))

    def set_log_levels(self, only: Container[str] | None = None) -> None:
        """Give the loggers the kernel's levels. Importing a library may make or change its logger."""
        for name, (level, is_special) in self.levels.items():
            # A library that makes a logger of its own class fails if the name is taken.
            exists = isinstance(logging.root.manager.loggerDict.get(name), logging.Logger)
            is_due = (only is None or name in only) and (exists or not is_special)
            if is_due and logging.getLogger(name).level != level:
                logging.getLogger(name).setLevel(level)

    def _category(self, name: tuple[str, str]) -> type:
        if name[0] == "builtins":
            return getattr(sys.modules["builtins"], name[1], Warning)
        if name not in self._categories:
            attributes = {"__module__": name[0], "__qualname__": name[1]}
            self._categories[name] = _NamedCategory(name[1], (Warning,), attributes)
        return self._categories[name]
