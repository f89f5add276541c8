"""This module lets nbpar act when a module is imported."""

import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """This finds the user's modules where the kernel did, and reports the ``watched`` imports.

    This lets a worker set a library up when the user's code imports it, and not import it itself.
    """

    def __init__(self, watched: Collection[str], imported: Callable[[str], None]) -> None:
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
        # The notebook may have changed folder since, or have loaded the module by its path.
        if (file := self._locations.get(name)) and os.path.exists(file):
            return importlib.util.spec_from_file_location(name, file)
        if name not in self._watched:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader and not isinstance(spec.loader, type):
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                self._imported(name)

            loader.exec_module = exec_module
        return spec
