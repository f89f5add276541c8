"""The notebook's process state, as a worker takes it on at the start of each run."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbpar.runtime import handles

from . import environment, library_settings


class ProcessState(NamedTuple):
    cwd: str | None
    path: list[str]
    argv: list[str]
    environ: dict[str, str]
    recursion_limit: int
    filters: list[tuple[Any, ...]]
    log_levels: dict[str, int]
    log_disabled: int
    root_logs: bool  # whether the notebook's root logger has a handler
    libraries: dict[str, bytes]
    locations: dict[str, str]
    handles: list[str]


@contextlib.contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    from threadpoolctl import threadpool_limits

    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        stack.enter_context(threadpool_limits(threads))
        yield


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def capture(locations: dict[str, str]) -> bytes:
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = None
    context = ProcessState(
        cwd,
        [entry for entry in sys.path if isinstance(entry, str)],
        list(map(str, sys.argv)),
        environment.current().variables,
        sys.getrecursionlimit(),
        [
            (a, m, (c.__module__, c.__qualname__), w, n)
            for a, m, c, w, n in warnings.filters
            if isinstance(c, type)
        ],
        {logger.name: logger.level for logger in _loggers() if logger.level},
        logging.root.manager.disable,
        bool(logging.root.handlers),
        library_settings.read_all(),
        locations,
        handles.tokens_in_use(),
    )
    return pickle.dumps(context, 5)


class _NamedCategory(type):
    """Matches a warning class by name. Importing each filter's library would be slow."""

    def __subclasscheck__(cls, other: type) -> bool:
        name = cls.__module__, cls.__qualname__
        return any((base.__module__, base.__qualname__) == name for base in other.__mro__)


class ProcessStateApplier:
    """Applies contexts in a worker, undoing whatever the last run changed."""

    def __init__(self) -> None:
        self.threads = 1
        self._libraries: dict[str, bytes] = {}
        self._pristine: dict[str, bytes] = {}
        self._categories: dict[tuple[str, str], type] = {}
        self._levels: dict[str, int] = {}

    def apply(self, context: ProcessState, threads: int) -> None:
        if context.cwd and os.path.isdir(context.cwd):
            os.chdir(context.cwd)
        sys.path[:], sys.argv[:] = context.path, context.argv
        sys.setrecursionlimit(context.recursion_limit)
        environment.adopt(environment.for_worker(context.environ, threads))
        self._apply_logging(context)
        self._libraries = context.libraries
        if threads != self.threads:
            from threadpoolctl import threadpool_limits

            threadpool_limits(threads)
            self.threads = threads
        for library in library_settings.LIBRARIES:
            if library in sys.modules:
                self.set_up(library)
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters += [(a, m, self._category(c), w, n) for a, m, c, w, n in context.filters]
        handles.close_all_but(context.handles)

    def set_up(self, library: str) -> None:
        if library not in self._pristine:
            self._pristine[library] = library_settings.read(library)
        library_settings.write(library, self._libraries.get(library, self._pristine[library]))
        if library == "torch" and sys.modules["torch"].get_num_threads() != self.threads:
            sys.modules["torch"].set_num_threads(self.threads)

    def _apply_logging(self, context: ProcessState) -> None:
        for name in {"root", *self._levels, *context.log_levels}:
            logger, level = logging.getLogger(name), context.log_levels.get(name, logging.NOTSET)
            if logger.level != level:
                logger.setLevel(level)
        self._levels = context.log_levels
        if logging.root.manager.disable != context.log_disabled:
            logging.disable(context.log_disabled)

    def _category(self, name: tuple[str, str]) -> type:
        if name[0] == "builtins":
            return getattr(sys.modules["builtins"], name[1], Warning)
        if name not in self._categories:
            attributes = {"__module__": name[0], "__qualname__": name[1]}
            self._categories[name] = _NamedCategory(name[1], (Warning,), attributes)
        return self._categories[name]
