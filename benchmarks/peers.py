"""This module compares nbpar with its peers in interleaved rounds, and judges each target."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Collection

from cases import CASES, SUITES, Case, Target
from measure import Figures, measure
from targets import verdict

from tools import PEERS, SPAWNING

#: A peer that takes longer than this on a case is measured once, or a run would take an hour.
SLOW = 4.0

#: This maps a case and a tool to the median figures, or to the reason why there are none.
Medians = dict[str, dict[str, Figures | str]]


def _wants_more(tool: str, case: Case, earlier: list[Figures | str]) -> bool:
    if not earlier or tool == "nbpar" or any(t.against == (tool,) for t in case.targets):
        return True
    return all(isinstance(figures, Figures) and figures.seconds < SLOW for figures in earlier)


def compare(names: Collection[str], only: Collection[str], start: str, rounds: int) -> Medians:
    rows: dict[str, dict[str, list[Figures | str]]] = defaultdict(lambda: defaultdict(list))
    for suite in SUITES:
        cases = [case for case in suite.cases if case.name in names]
        tools = [*suite.tools, *(tool for case in cases for tool in case.also)]
        for _ in range(rounds):
            for tool in (tool for tool in tools if not only or tool in only):
                own = [case for case in cases if tool in suite.tools + case.also]
                due = [case for case in own if _wants_more(tool, case, rows[case.name][tool])]
                # A case with no setup repeats the one before it.
                needed = {c.name for c in due} | {
                    own[own.index(c) - 1].name for c in due if not c.setup
                }
                for name, figures in measure(
                    suite, [c for c in own if c.name in needed], tool, start
                ).items():
                    rows[name][tool].append(figures)
        for case in cases:
            _report(case, rows[case.name])
    return {name: {t: _median(found) for t, found in row.items()} for name, row in rows.items()}


def _median(found: list[Figures | str]) -> Figures | str:
    failure = next((figures for figures in found if isinstance(figures, str)), None)
    return failure or Figures(*map(statistics.median, zip(*found, strict=True)))


def _report(case: Case, row: dict[str, list[Figures | str]]) -> None:
    print(f"\n{case.name}: {CASES[case.name].title}")
    medians = {tool: _median(found) for tool, found in row.items()}
    for tool, median in medians.items():
        if isinstance(median, str):
            print(f"  {tool:<13}{median}")
            continue
        each = " ".join(f"{figures.seconds:.3g}" for figures in row[tool])
        print(f"  {tool:<13}{median.seconds:9.4f} s {median.mib:6.0f} MiB   ({each})")
    for target in case.targets:
        if text := _judge(target, {t: m for t, m in medians.items() if isinstance(m, Figures)}):
            print(f"  {text}", flush=True)


def _judge(target: Target, medians: dict[str, Figures]) -> str | None:
    figures = {tool: getattr(median, target.figure) for tool, median in medians.items()}
    if "nbpar" not in figures:
        return None
    if isinstance(target.against, int):
        base, label = target.against, "the data"
    elif measured := figures.keys() & set(target.against):
        base, best = min((figures[tool], tool) for tool in measured)
        group = {PEERS: ", the best peer", SPAWNING: ", the best spawning peer"}
        label = best + group.get(target.against, "")
    else:
        return None
    ratio = figures["nbpar"] / base
    kind = {"seconds": "time", "mib": "memory"}[target.figure]
    return f"{kind} {ratio:.3f}x {label}; {verdict(f'{target.most:.3g}x', ratio <= target.most)}"
