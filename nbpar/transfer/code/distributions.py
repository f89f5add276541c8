"""This module recognises the files that an installer has put outside `site-packages`.

`pip install --target` leaves a RECORD of every file beside the packages. An editable install lists
only its link to the user's folder, so the files there stay the user's.
"""

import contextlib
import csv
import functools
import os
import sys


def is_installed(path: str) -> bool:
    """Return whether an installed distribution lists this file as its own."""
    if not os.path.isabs(path):
        return False
    path = os.path.normpath(path)
    for folder in _import_roots(path):
        with contextlib.suppress(OSError):
            listed = _listed_files(folder, os.stat(folder).st_mtime_ns)
            if os.path.normcase(os.path.relpath(path, folder)) in listed:
                return True
    return False


def _import_roots(path: str) -> set[str]:
    """Return the folders from which a file may have been imported."""
    outside_packages = os.path.dirname(path)
    while os.path.exists(os.path.join(outside_packages, "__init__.py")):
        if outside_packages == (outside_packages := os.path.dirname(outside_packages)):
            break
    roots = {outside_packages}
    # A namespace package has no __init__.py, so only the search path tells where it starts.
    with contextlib.suppress(OSError):  # The working folder may have been deleted.
        roots.update(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    return {root for root in roots if path.startswith(os.path.join(root, ""))}


@functools.lru_cache(maxsize=64)
def _listed_files(folder: str, changed: int) -> frozenset[str]:
    """Return the files in a folder's RECORDs. The time it was ``changed`` keeps the cache fresh."""
    found: set[str] = set()
    for name in os.listdir(folder):
        if name.endswith(".dist-info"):
            with (
                contextlib.suppress(OSError, csv.Error),
                open(os.path.join(folder, name, "RECORD"), encoding="utf-8", errors="replace") as f,
            ):
                found.update(os.path.normcase(row[0]) for row in csv.reader(f) if row)
    return frozenset(found)
