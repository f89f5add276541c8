"""This module moves a worker between working folders."""

import os
import sys
import tempfile

from .launch import IDLE_FOLDER


class WorkingFolder:
    """This is the folder from which a worker's relative paths start."""

    def __init__(self) -> None:
        self._left: str | None = None

    def enter(self, path: str | None) -> None:
        """Move to ``path``. If that was deleted, or is None, relative paths fail from now on."""
        if path and os.path.isdir(path):
            os.chdir(path)
        elif sys.platform == "win32":  # No process can be in a deleted folder there.
            raise FileNotFoundError(
                f"The notebook's working folder, {path}, is gone. Move to another with %cd."
            )
        else:
            os.chdir(empty := tempfile.mkdtemp())
            os.rmdir(empty)

    def leave(self) -> None:
        """Move an idle worker out of the user's folder, which Windows could not delete or rename."""
        if sys.platform == "win32":
            self._left = os.getcwd()
            os.chdir(IDLE_FOLDER)

    def return_to_last(self) -> None:
        """Undo `leave`, so that an exit handler does not write among Python's own files."""
        if self._left and os.getcwd() == IDLE_FOLDER:
            os.chdir(self._left if os.path.isdir(self._left) else tempfile.gettempdir())
