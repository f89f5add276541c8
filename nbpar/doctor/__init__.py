"""Checks that nbpar can work here, with a remedy for whatever is in the way."""

from __future__ import annotations

from collections.abc import Callable

from . import installation, machine, workers
from .findings import Finding, Verdict, failure, problem, report

__all__ = ["Finding", "Verdict", "examine", "report"]

#: Causes come before their effects, because the report says to start at the top.
_CHECKS: dict[str, Callable[[], Finding]] = {
    "Python": installation.python,
    "libraries": installation.libraries,
    "folder": installation.folder,
    "CPUs": machine.cpus,
    "memory": machine.memory,
    "/dev/shm": machine.dev_shm,
    "descriptors": machine.descriptors,
    "processes": machine.processes,
    "start method": workers.start_method,
    "round trip": workers.round_trip,
    "widget": installation.widget,
}


def examine() -> dict[str, Finding]:
    """The findings by subject. A machine that breaks one check still gets the others."""
    findings = {}
    for subject, check in _CHECKS.items():
        try:
            findings[subject] = check()
        except Exception as error:
            findings[subject] = problem(
                f"could not be checked: {failure(error)}",
                "Fix any other problem here, then restart Python and try again.",
            )
    return findings
