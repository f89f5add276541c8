"""This benchmark checks that time grows linearly, with ten times each size and with 32 workers.

The largest case holds 6.5 GiB, and the array's two copies take 10 GiB.
"""

from __future__ import annotations

from cases import SUITES
from measure import Figures, measure
from targets import verdict

#: Each variant has a title, its change, the most that time may grow by, and the cases it skips.
#: With eight times the workers, the cases that send to all have eight times the items too.
_VARIANTS = (
    ("10x the size", {"scale": 10}, 12, ("first", "warmed")),
    ("32 workers", {"workers": 32}, 10, ()),
)


def main(start: str, _rounds: int) -> None:
    print("\nscaling: nbpar alone, one run each")
    for suite in SUITES:
        base = measure(suite, suite.cases, "nbpar", start)
        for title, variant, most, skipped in _VARIANTS:
            cases = [case for case in suite.cases if case.name not in skipped]
            for name, large in measure(suite, cases, "nbpar", start, **variant).items():
                if not (isinstance(small := base[name], Figures) and isinstance(large, Figures)):
                    print(f"  {name:<7}{title:<13}{small}, {large}; {verdict(f'{most}x', False)}")
                    continue
                growth = large.seconds / small.seconds
                print(
                    f"  {name:<7}{title:<13}{small.seconds:8.4f} to {large.seconds:8.4f} s ({growth:4.1f}x), "
                    f"{small.mib:4.0f} to {large.mib:4.0f} MiB; "
                    + verdict(f"{most}x", growth <= most),
                    flush=True,
                )
