"""`multiprocessing`'s interfaces, on nbpar's launcher, transfer, widget and guards."""

# First, because in a worker this import runs `install`, which imports the rest of this package.
import multiprocessing  # noqa: F401

from .context import get_context
from .patching import install, uninstall

__all__ = ["get_context", "install", "uninstall"]
