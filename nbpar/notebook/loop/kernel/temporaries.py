"""This module works out the last values of a loop's variables and temporaries, once it has stopped."""

import contextlib
from collections.abc import Callable
from typing import Any

from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.messages import NoValue
from nbpar.notebook.loop.tracking import objects

from .items import LoopItems

#: Given the last iteration that counts for each name, this returns the values that were set.
Fetch = Callable[[dict[str, int]], dict[str, Any]]


def last_values(
    plan: Plan, items: LoopItems, fetch: Fetch, last: int, line: int, *, failed: bool
) -> dict[str, Any]:
    """Return the values after iteration ``last`` stopped at a kernel ``line``, or ended if that is 0."""
    program, handovers = items.program, plan.programs.ownership.handovers
    start = plan.start_of(line)
    # When a kernel line in an inner loop failed, the worker had already finished that loop.
    overwritten = plan.split.inner_lines.get(start, ()) if failed else ()
    limits, values = {}, dict[str, Any]()
    for name in program.temporaries + program.handed_over:
        if name in handovers and plan.loop.body[handovers[name][0]].lineno <= line:
            continue  # The kernel has it already.
        changes = [write.node.lineno for write in plan.outline.writes if write.name == name]
        later = (
            [at > line for at in plan.outline.lines_setting(name) + changes] if line else [False]
        )
        if name in overwritten or (failed and any(later) and not all(later)):
            values[name] = NoValue.LOST
        elif name not in program.handed_over:
            limits[name] = last - 1 if all(later) else last
    values |= fetch(limits)
    for name in program.changed_later.get(start, ()) if failed else ():
        if limits.get(name) == last and not objects.is_simple((values.get(name),)):
            values[name] = NoValue.LOST
    names = plan.programs.item_names if items.dataset is None else ()
    if program.simple_items or any(values.get(name) is NoValue.LOST for name in names):
        targets: dict[str, Any] = {}
        for index in range(max(0, last - 1), last + 1):
            with contextlib.suppress(Exception):  # Unpacking the last item may be what failed.
                exec(plan.programs.unpack, {"__item": items[index]}, targets)
        values |= {name: value for name, value in targets.items() if name in names}
    return values
