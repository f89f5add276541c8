"""This package gives `multiprocessing`'s interfaces nbpar's workers, transfer, widget and guards.

A worker imports it along with `multiprocessing`, and seldom needs the kernel's side of the runtime.
The imports that would load that side are therefore inside functions.
"""

# This comes first, because in a worker it runs `install`, which imports the rest of this package.
import multiprocessing  # noqa: F401

from .context import get_context
from .patching import install, uninstall

__all__ = ["get_context", "install", "uninstall"]
