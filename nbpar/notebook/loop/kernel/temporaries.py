"""Gives the loop variable and the temporaries their last values, when the loop has stopped."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.worker.last_values import NoValue

from .items import LoopItems

#: From the last iteration that counts for each name, to the values of those that were set.
Fetch = Callable[[dict[str, int]], dict[str, Any]]


def last_values(
    plan: Plan, items: LoopItems, fetch: Fetch, last: int, line: int, *, failed: bool
) -> dict[str, Any]:
    """Iteration ``last`` stopped at ``line`` of the notebook's part, or else ran to its end."""
    program, handovers = items.program, plan.programs.ownership.handovers
    start = plan.start_of(line)
    # When the notebook's line failed, the worker had gone past it.
    overrun = plan.split.repeated.get(start, ()) if failed else ()
    limits, values = {}, dict[str, Any]()
    for name in program.temporaries + program.handed_over:
        if name in handovers and plan.loop.body[handovers[name][0]].lineno <= line:
            continue
        later = [at > line for at in plan.binding_lines(name)] if line else [False]
        if name in overrun or (failed and any(later) and not all(later)):
            values[name] = NoValue.LOST
        elif name not in program.handed_over:
            limits[name] = last - all(later)
    values |= fetch(limits)
    for name in program.changed_later.get(start, ()) if failed else ():
        if limits.get(name) == last and not objects.is_simple((values.get(name),)):
            values[name] = NoValue.LOST
    item_names = plan.programs.item_names if items.dataset is None else ()
    if program.simple_items or any(values.get(name) is NoValue.LOST for name in item_names):
        values |= {n: v for n, v in _targets(plan, items, last).items() if n in item_names}
    return values


def _targets(plan: Plan, items: LoopItems, last: int) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for index in range(max(0, last - 1), last + 1):
        with contextlib.suppress(Exception):  # Unpacking the last item may be what failed.
            exec(plan.programs.unpack, {"__item": items[index]}, found)
    return found
