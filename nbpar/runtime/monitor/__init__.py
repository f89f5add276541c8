"""The thread that samples the workers' memory and processes, and stops a run past its limits."""

# Stored results refer to the class by this module's name.
from nbpar.watch.stats import Stats

__all__ = ["Stats"]
