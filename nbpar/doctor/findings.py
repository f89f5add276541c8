"""This module defines what a check finds, and formats the report of all the findings."""

import enum
import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from nbpar import units


class Verdict(enum.Enum):
    """This says how serious a finding is. The values are ANSI colour codes."""

    OK = 32
    WARNING = 33  # nbpar works, but something that people expect does not.
    PROBLEM = 31  # Runs will fail.


class Finding(NamedTuple):
    """This says what one check found, and what to do about it."""

    verdict: Verdict
    text: str
    remedy: str = ""


def ok(text: str) -> Finding:
    return Finding(Verdict.OK, text)


def warning(text: str, remedy: str) -> Finding:
    return Finding(Verdict.WARNING, text, remedy)


def problem(text: str, remedy: str) -> Finding:
    return Finding(Verdict.PROBLEM, text, remedy)


def failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


_INDENT = " " * 23


def _wrap(text: str) -> list[str]:
    """Wrap text into lines, but keep paths and indented commands whole, so they can be copied."""
    wrap = textwrap.TextWrapper(76, break_long_words=False, break_on_hyphens=False).wrap
    wrapped = ([line] if line.startswith(" ") else wrap(line) for line in text.splitlines())
    return [part for parts in wrapped for part in parts]


def report(findings: Mapping[str, Finding], *, colour: bool = False) -> str:
    rows = []
    for subject, (verdict, text, remedy) in findings.items():
        label = f"{verdict.name.lower():<9}"
        if colour:
            label = f"\x1b[{verdict.value}m{label}\x1b[0m"
        rows.append(f"{label}{subject:<14}" + f"\n{_INDENT}".join(_wrap(f"{text}\n{remedy}")))
    counts = Counter(finding.verdict for finding in findings.values())
    found = [verdict for verdict in (Verdict.PROBLEM, Verdict.WARNING) if counts[verdict]]
    tally = " and ".join(units.count(counts[verdict], verdict.name.lower()) for verdict in found)
    if counts[Verdict.PROBLEM]:
        closing = f"Not ready: {tally}. Start with the first problem."
    else:
        closing = f"Ready, with {tally}." if tally else "Ready."
    return "\n".join([*rows, "", closing])
