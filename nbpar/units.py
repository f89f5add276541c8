"""This module formats sizes, durations and counts for people to read."""

from collections.abc import Iterable


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(nbytes) < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.1f} {unit}" if abs(nbytes) < 10 and unit != "B" else f"{nbytes:.0f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def precise_duration(seconds: float) -> str:
    """Do as `duration` does, but give a short time in smaller units."""
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if 0 < (amount := seconds * scale) < 999.5:
            return f"{amount:.1f} {unit}" if amount < 9.95 else f"{amount:.0f} {unit}"
    return duration(seconds) if seconds else "0 s"


def count(n: int, noun: str) -> str:
    plural = "" if n == 1 else "es" if noun.endswith("s") else "s"
    return f"{n:,} {noun}{plural}"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Name numbered things briefly, as in ``rank 2`` or ``ranks 0-3, 7``."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for n in ordered:
        if runs and runs[-1][1] == n - 1:
            runs[-1][1] = n
        else:
            runs.append([n, n])
    listed = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)
    return f"{noun}{'' if len(ordered) == 1 else 's'} {listed}"
