"""This script measures nbpar, beside its peers where it has any, in fresh real kernels."""

from __future__ import annotations

import argparse

import arrow_data
import chart
import cluster
import datasets_and_store
import frame_apply
import grid_search
import large_batches
import loader
import loop
import overheads
import peers
import portable
import repeated_data
import reporting
import scaling
import settings
import warm_calls
import watching
from cases import CASES

from tools import TOOLS

#: Each takes the start method and the number of rounds, and prints its own report.
OTHERS = {
    "cell": overheads.cell,
    "turns": warm_calls.warm,
    "sleeps": warm_calls.sleeps,
    "repeated": repeated_data.main,
    "images": large_batches.images,
    "pass": large_batches.one_pass,
    "portable": portable.main,
    "descriptors": overheads.descriptors,
    "settings": settings.main,
    "scaling": scaling.main,
    "loader": loader.main,
    "watching": watching.main,
    "report": reporting.main,
    "loop": loop.main,
    "cluster": cluster.main,
    "data": datasets_and_store.main,
    "apply": frame_apply.main,
    "grid": grid_search.main,
    "arrow": arrow_data.main,
}


def main() -> None:
    known = [*CASES, *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"{', '.join(known)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--start", choices=["template", "spawn"], default="template")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=(), help="only these")
    parser.add_argument("--chart", metavar="FILE", help="draw the comparison with the peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"no such case: {', '.join(unknown)}")
    names = arguments.cases or known
    if "again" in names:
        names = [*names, "array"]
    medians = peers.compare(names, arguments.tools, arguments.start, arguments.rounds)
    if arguments.chart:
        chart.draw(medians, arguments.chart)
    for name in (name for name in OTHERS if name in names):
        OTHERS[name](arguments.start, arguments.rounds)


if __name__ == "__main__":
    main()
