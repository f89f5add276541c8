"""This module notices a library whose files have changed while the notebook was running.

Warm workers would have the old version, and new ones the new. So all are replaced when an installed
package changes. The notebook still has the old version, and a run that uses it gets a warning.
"""

import os
import sys
from collections.abc import Iterable
from types import ModuleType

from nbpar.errors import warn
from nbpar.transfer.code.code_names import is_users_file
from .libraries.paths import is_a, is_standard, members
from .staleness import Stamp, stamp


def _libraries() -> dict[str, tuple[str, str | None]]:
    """Return the file and the version of each installed package that is imported, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and not is_standard(name) and is_a(module, ModuleType):
            file, version = map(members(module).get, ("__file__", "__version__"))
            if (
                isinstance(file, str)
                and name not in ("__main__", "nbpar")
                and not is_users_file(file)
            ):
                found[name] = file, version if isinstance(version, str) else None
    return found


def versions() -> dict[str, str | None]:
    return {name: version for name, (_, version) in _libraries().items()}


class UpgradeWatch:
    """This holds the stamps of the installed packages that the notebook has imported."""

    def __init__(self) -> None:
        #: By name, each package's file, and its stamp when the notebook was first seen to have it.
        self._first: dict[str, tuple[str, Stamp]] = {}
        #: These are looked at before each run. An installer changes the folder that holds a package.
        self._stamps: dict[str, Stamp] = {}
        self._seen: tuple[int, int] = (0, 0)

    def has_changed(self, imported: list[str]) -> bool:
        """Return whether a package has changed since the last call. The user ``imported`` these."""
        now = {path: stamp(path) for path in self._stamps}
        changed, self._stamps = now != self._stamps, now
        if (seen := (len(sys.modules), len(imported))) != self._seen:
            self._seen = seen
            for name, (file, _) in _libraries().items():
                if name not in self._first:
                    self._first[name] = file, stamp(file)
            named = {name.partition(".")[0] for name in imported}
            for name, (file, _) in self._first.items():
                folder = os.path.dirname(file.removesuffix(f"{os.sep}__init__.py"))
                for path in (folder, file) if name in named else (folder,):
                    if path not in self._stamps:
                        self._stamps[path] = stamp(path)
        return changed

    def warn_of(self, reported: Iterable[dict[str, str | None]]) -> None:
        """Warn of the packages that workers have imported in another version than the notebook."""
        theirs = {name: version for report in reported for name, version in report.items()}
        for name, (file, version) in _libraries().items() if theirs else ():
            is_edited = self._first.get(name, (file, stamp(file))) != (file, stamp(file))
            if name in theirs and (
                theirs[name] != version if version and theirs[name] else is_edited
            ):
                warn(
                    f"{name} was changed on disk after the notebook imported it. Workers run the new "
                    "version, and the notebook the old: restart the kernel."
                )
