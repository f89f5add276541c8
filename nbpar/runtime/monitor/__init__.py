"""This folder watches the workers' memory and processes, and stops a run past its limits."""

from nbpar.watch.stats import Stats

Stats.__module__ = __name__  # Stored results refer to the class by this module's name.
