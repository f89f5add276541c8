"""This package checks that nbpar can work here, and gives a remedy for whatever is in the way."""

from collections.abc import Callable

from . import installation, machine, memory_rules, workers
from .findings import Finding, Verdict, failure, problem, report

__all__ = ["Finding", "Verdict", "examine", "report"]

#: Causes come before their effects, because the report says to start at the top.
_CHECKS: dict[str, Callable[[], Finding]] = {
    "Python": installation.check_python,
    "libraries": installation.check_libraries,
    "folder": installation.check_folder,
    "CPUs": machine.check_cpus,
    "memory": machine.check_memory,
    "memory rules": memory_rules.check_memory_rules,
    "/dev/shm": machine.check_dev_shm,
    "descriptors": machine.check_descriptors,
    "processes": machine.check_processes,
    "start method": workers.check_start_method,
    "round trip": workers.check_round_trip,
    "widget": installation.check_widget,
}


def examine() -> dict[str, Finding]:
    """Run every check, even if one raises, and return the findings by subject."""
    findings = {}
    for subject, check in _CHECKS.items():
        try:
            findings[subject] = check()
        except Exception as error:
            remedy = "Fix any other problem here, then restart Python and try again."
            findings[subject] = problem(f"could not be checked: {failure(error)}", remedy)
    return findings
