"""Named semaphores and folders, which outlive a process that is killed."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile

#: "semaphore" or "folder", and its name.
NamedResource = tuple[str, str]


def prefix(family: int) -> str:
    """``family`` is the pid of the supervisor that will clean up. macOS allows 31 characters."""
    return f"nbpar-{family}-"


def remove(leftover: NamedResource) -> None:
    kind, name = leftover
    if kind == "folder":
        shutil.rmtree(name, ignore_errors=True)
    else:
        import _multiprocessing

        with contextlib.suppress(OSError):
            vars(_multiprocessing)["sem_unlink"](name)


def find(family: int) -> set[NamedResource]:
    """Those that can be listed, which covers the ones that workers made. macOS lists no semaphores."""
    pattern = f"{prefix(family)}*"
    folders = glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), pattern))
    names = ["/" + os.path.basename(path)[4:] for path in glob.glob(f"/dev/shm/sem.{pattern}")]
    return {("folder", folder) for folder in folders} | {("semaphore", name) for name in names}
