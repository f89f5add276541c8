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
        around: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> None:
        """Each import that is not part of another one runs inside ``around()``."""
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
        is_outermost = self._around and not getattr(self._thread, "is_importing", False)
        is_reported = is_outermost or name in self._watched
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
            name, was_importing = module.__name__, getattr(self._thread, "is_importing", False)
            with self._around() if self._around and not was_importing else nullcontext():
                self._thread.is_importing = True
                try:
                    execute(module)
                    if name in self._watched:
                        self._imported(name)
                finally:
                    self._thread.is_importing = was_importing

        loader.exec_module = exec_module
