"""A console is where a run's text goes."""

import os
import shutil
import sys
import warnings

from nbpar.runtime.common.protocol import Display


class Console:
    """This writes to a terminal. In a notebook, a subclass writes to the cell.

    Every method is called from the thread that drives the run.
    """

    def __init__(self, *, quiet: bool) -> None:
        self.quiet = quiet
        self._status_width = 0

    def write(self, stream: str, text: str) -> None:
        """Write whole lines to "stdout" or "stderr"."""
        self.erase_status()
        if target := getattr(sys, stream):
            encoding = getattr(target, "encoding", None) or "utf-8"
            target.write(text.encode(encoding, "replace").decode(encoding))

    def display(self, label: str, shown: Display) -> None:
        lines = shown.data.get("text/plain", "").splitlines()
        self.write("stdout", "".join(f"{label}{line}\n" for line in lines))

    def has_room(self) -> bool:
        """Return whether there is room for a line that other code, such as logging, will print."""
        self.erase_status()
        return True

    def show_warning(self, text: str, category: type[Warning], file: str, line: int) -> None:
        warnings.showwarning(text, category, file, line)

    def hint(self, text: str) -> None:
        if not self.quiet:
            self.write("stderr", f"nbpar: {text}\n")

    def file_label(self, filename: str) -> str:
        """Return what the user calls a file of code."""
        return os.path.basename(filename)

    def show_status(self, line: str) -> None:
        """Show a line that the next one, or any other output, replaces."""
        line = line[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line:{self._status_width}}", end="", file=sys.stderr, flush=True)
        self._status_width = len(line)

    def erase_status(self) -> None:
        if self._status_width:
            print(f"\r{'':{self._status_width}}\r", end="", file=sys.stderr, flush=True)
            self._status_width = 0
