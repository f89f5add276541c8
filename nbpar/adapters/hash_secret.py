"""This module reads the secret with which this interpreter hashes strings."""

import ctypes


def hash_secret() -> tuple[int, int] | None:
    """Return the two keys of SipHash, or None if the interpreter does not export them."""
    try:
        first, second = (ctypes.c_uint64 * 2).in_dll(ctypes.pythonapi, "_Py_HashSecret")
    except (AttributeError, ValueError):
        return None
    return first, second
