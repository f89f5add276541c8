"""This module replaces one file with another, also while Windows has either of them open."""

import os
import sys
import time

#: Windows refuses while a virus scanner, an indexer or a reader has a file open, which is brief.
_PATIENCE = 10.0 if sys.platform == "win32" else 0.0


def replace(source: str, target: str) -> None:
    deadline, pause = time.monotonic() + _PATIENCE, 0.001
    while True:
        try:
            return os.replace(source, target)
        except PermissionError:
            # A read-only file gives the same error, and waiting would not help.
            is_read_only = os.path.exists(target) and not os.access(target, os.W_OK)
            if is_read_only or time.monotonic() >= deadline:
                raise
        time.sleep(pause := min(2 * pause, 0.1))
