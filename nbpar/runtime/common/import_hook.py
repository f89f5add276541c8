"""This module lets nbpar act when a module is imported."""

import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """This finds the user's modules where the kernel did, and reports the ``watched`` imports.

    This lets a worker set a library up when the user's code imports it, and not import it itself.
    """

    def __init__(
        self,
        watched: Collection[str],
        imported: Callable[[str], None],
        around: Callable[[set[str]], AbstractContextManager[None]] | None = None,
    ) -> None:
        """Each import that is not part of another one runs inside ``around(names)``.

        By the end of that block, ``names`` has every module that the import has looked for.
        """
        self._around = around
        self._thread = threading.local()
        self._locations: dict[str, str] = {}
        self._watched = watched
        self._imported = imported
        self._stale = self._refreshed = False
        sys.meta_path.insert(0, self)

    def follow(self, locations: dict[str, str]) -> None:
        """Begin a run, in which the user's modules are in these files."""
        self._locations = locations
        # A package may have been installed since the last run. Clearing the import caches is slow,
        # so it waits for an import, except the first time, when clearing may itself import.
        self._stale, self._refreshed = self._refreshed, True
        if not self._stale:
            importlib.invalidate_caches()

    def remove(self) -> None:
        sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self._stale:
            self._stale = False
            importlib.invalidate_caches()
        if (names := getattr(self._thread, "names", None)) is not None:
            names.add(name)
        is_reported = name in self._watched or (self._around and names is None)
        # The notebook may have changed folder since, or have loaded the module by its path.
        if (file := self._locations.get(name)) and os.path.exists(file):
            spec = importlib.util.spec_from_file_location(name, file)
        elif is_reported:
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            finders = (finder for finder in later if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        else:
            return None
        if is_reported and spec and isinstance(getattr(spec.loader, "__dict__", None), dict):
            self._report(spec.loader)
        return spec

    def _report(self, loader: Any) -> None:
        """Have a loader tell this hook of the next module that it runs."""
        if not (execute := getattr(loader, "exec_module", None)):
            return

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            name, outer = module.__name__, getattr(self._thread, "names", None)
            names = outer or {name}
            with self._around(names) if self._around and not outer else nullcontext():
                self._thread.names = names
                try:
                    execute(module)
                    if name in self._watched:
                        self._imported(name)
                finally:
                    self._thread.names = outer

        loader.exec_module = exec_module
