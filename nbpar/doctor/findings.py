"""What a check found, and the report of them all."""

from __future__ import annotations

import enum
import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from nbpar import units


class Verdict(enum.Enum):
    """The values are ANSI colours."""

    OK = 32
    WARNING = 33  # nbpar works, but something that people expect does not
    PROBLEM = 31  # runs will fail


class Finding(NamedTuple):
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
    """Paths and commands stay whole, so that they can be copied."""
    return [
        part
        for line in text.splitlines()
        for part in (
            [line]
            if line.startswith(" ")
            else textwrap.wrap(line, 76, break_long_words=False, break_on_hyphens=False)
        )
    ]


def report(findings: Mapping[str, Finding], *, colour: bool = False) -> str:
    rows = []
    for subject, (verdict, text, remedy) in findings.items():
        label = f"{verdict.name.lower():<9}"
        if colour:
            label = f"\x1b[{verdict.value}m{label}\x1b[0m"
        rows.append(f"{label}{subject:<14}" + f"\n{_INDENT}".join(_wrap(f"{text}\n{remedy}")))
    counts = Counter(finding.verdict for finding in findings.values())
    tally = " and ".join(
        units.count(counts[verdict], verdict.name.lower())
        for verdict in (Verdict.PROBLEM, Verdict.WARNING)
        if counts[verdict]
    )
    if counts[Verdict.PROBLEM]:
        closing = f"Not ready: {tally}. Start with the first problem."
    else:
        closing = f"Ready, with {tally}." if tally else "Ready."
    return "\n".join([*rows, "", closing])
