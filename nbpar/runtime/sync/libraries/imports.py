"""This module keeps track of what the user's cells import, and which of those names they use."""

import sys
from types import ModuleType
from typing import Any

from . import plugins
from .effects import Findings
from .paths import Access, Path, home_of, is_a, members


class Imports:
    """This holds the imports of all the cells together."""

    def __init__(self) -> None:
        #: These are the full names of everything that is imported, in order.
        self.modules: list[str] = []
        self._bound: dict[str, tuple[str, str | None]] = {}
        self._starred: list[str] = []
        self._names_read: set[str] = set()

    @property
    def version(self) -> tuple[int, ...]:
        """This changes whenever `objects` or `plugins` might."""
        relevant = self._names_read if self._starred else self._names_read & self._bound.keys()
        return len(sys.modules), len(self.modules), len(relevant)

    def add(self, cell: Findings) -> None:
        self.modules += [name for name in dict.fromkeys(cell.imported) if name not in self.modules]
        self._bound |= cell.imports
        self._starred += [name for name in cell.starred if name not in self._starred]
        self._names_read |= cell.names_read

    def path_of(self, name: str, namespace: dict[str, Any]) -> Path | None:
        """Return the path of what one of the user's names stands for, if that is in a module."""
        module, attribute = self._bound.get(name, ("", None))
        if name in namespace:
            return home_of(namespace[name], [module, *self._starred])
        if not module:
            return None
        # A function may import it.
        return Path(module).then(Access.ATTRIBUTE, attribute) if attribute else Path(module)

    def objects(self) -> list[Path]:
        """Return the paths of what ``from module import name`` has taken out of loaded modules."""
        pairs = [(module, name) for module, name in self._bound.values() if name]
        pairs += [(module, name) for module in self._starred for name in sorted(self._names_read)]
        return [
            Path(module).then(Access.ATTRIBUTE, name)
            for module, name in pairs
            if is_a(sys.modules.get(module), ModuleType) and name in members(sys.modules[module])
        ]

    def plugins(self) -> list[tuple[str, str]]:
        """Return each module that extends a package, with the name of that package."""
        used = set(self._starred)
        for name in self._bound.keys() & self._names_read:
            module, attribute = self._bound[name]
            used |= {module, f"{module}.{attribute}"}
        used |= {name for name in self.modules if name.rpartition(".")[2] in self._names_read}
        loaded = [name for name in self.modules if name in sys.modules]
        return plugins.find(loaded, used)
