"""This module tells a shared mapping of a file from a private one."""

import contextlib


def is_known_to_be_shared(address: int) -> bool:
    """Return whether writes at an address reach the file that is mapped there. Only Linux tells."""
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            span, permissions, _ = line.split(maxsplit=2)
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return permissions.endswith(b"s")
    return False
