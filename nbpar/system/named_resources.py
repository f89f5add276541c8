"""This module names, finds and removes the semaphores and folders that outlive a killed process."""

import contextlib
import glob
import os
import shutil
import tempfile

#: This is a kind, "semaphore" or "folder", and a name.
NamedResource = tuple[str, str]


def prefix(supervisor_pid: int) -> str:
    """Return how the names that this supervisor removes start. macOS allows 31 characters."""
    return f"nbpar-{supervisor_pid}-"


def remove(resource: NamedResource) -> None:
    kind, name = resource
    if kind == "folder":
        shutil.rmtree(name, ignore_errors=True)
    else:
        import _multiprocessing

        with contextlib.suppress(OSError):
            vars(_multiprocessing)["sem_unlink"](name)


def list_existing(supervisor_pid: int) -> set[NamedResource]:
    """List this supervisor's resources, workers' included. macOS cannot list semaphores."""
    pattern = f"{prefix(supervisor_pid)}*"
    folders = glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), pattern))
    names = ["/" + os.path.basename(path)[4:] for path in glob.glob(f"/dev/shm/sem.{pattern}")]
    return {("folder", folder) for folder in folders} | {("semaphore", name) for name in names}
