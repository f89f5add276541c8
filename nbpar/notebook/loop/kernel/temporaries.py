"""This module gives a loop's variables and temporaries their last values, once it has stopped.

Workers run ahead, so the value that counts for a name is from the last iteration that took effect,
or from the one before it if that iteration stopped short of the line that sets the name.
"""

import contextlib
from typing import Any

from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.iteration_log import ChunkResult
from nbpar.notebook.loop.messages import LastValuesQuery, NoValue
from nbpar.notebook.loop.tracking import objects
from nbpar.runtime.run.worker_driver import WorkerDriver
from .items import LoopItems
from .loop_record import LoopRecord
from .replay import Replay

#: An iteration that ran ahead gets this many seconds to end, beyond what one usually takes.
_PATIENCE = 2.0


class LastValueFetcher:
    """This fetches the temporaries' last values from the workers, and sets them in the notebook."""

    def __init__(
        self, plan: Plan, items: LoopItems, replay: Replay, driver: WorkerDriver, workers: set[int]
    ) -> None:
        self._plan, self._items, self._replay, self._driver = plan, items, replay, driver
        #: These workers have sent results, and these names could not be brought back.
        self.workers, self.lost = workers, list[str]()
        #: These iterations come from a run that had stopped, which never learnt what `_unknown` set.
        self._reused: list[range] = []
        self._unknown: list[range] = []
        #: By name, this has the iteration that last set a temporary, and the value. A run that
        #: resumes starts with the stopped run's, since its cell may have set those names anew.
        self.last_set: dict[str, tuple[int, Any]] = {}
        self._indices: dict[str, int] = {}
        self._small_at, self._small_values = -1, dict[str, Any]()

    def continue_from(self, record: LoopRecord) -> None:
        """Take over what a stopped run knew of the temporaries, and keep its record up to date."""
        self._reused = [range(*pair) for pair in record.reused_ranges().items()]
        self._unknown, self.last_set = record.without_temporaries(), record.last_set

    def note_chunk(self, start: int, result: ChunkResult) -> None:
        """Keep the small values that came with a chunk, which may save asking for them."""
        self._small_at, self._small_values = start + result.done - 1, result.small_values or {}

    def bind(self, line: int, *, failed: bool) -> None:
        """Set the names for a loop that stopped at a kernel ``line``, which is 0 at its end."""
        plan = self._plan
        last = self._replay.begun - 1
        for name, value in sorted(self._last_values(last, line, failed).items()):
            plan.namespace[name] = value
            self.last_set[name] = self._indices.get(name, last), value
            if isinstance(value, NoValue):
                del plan.namespace[name]
            if value is NoValue.LOST and name not in plan.hidden:
                self.lost.append(name)

    def _last_values(self, last: int, line: int, failed: bool) -> dict[str, Any]:
        plan, items, program = self._plan, self._items, self._items.program
        handovers, start = plan.programs.ownership.handovers, plan.start_of(line)
        # When a kernel line in an inner loop failed, the worker had already finished that loop.
        overwritten = plan.split.inner_lines.get(start, ()) if failed else ()
        limits, values = {}, dict[str, Any]()
        for name in program.temporaries + program.handed_over:
            if name in handovers and plan.loop.body[handovers[name][0]].lineno <= line:
                continue  # The kernel has it already.
            changes = [write.node.lineno for write in plan.outline.writes if write.name == name]
            later = [0 < line < at for at in plan.outline.lines_setting(name) + changes]
            if name in overwritten or (failed and any(later) and not all(later)):
                values[name] = NoValue.LOST
            elif name not in program.handed_over:
                limits[name] = last - 1 if line and all(later) else last
        values |= {n: v for n, v in self._small_values.items() if limits.get(n) == self._small_at}
        if missing := {name: limit for name, limit in limits.items() if name not in values}:
            logs = frozenset(index for index, _ in self._replay.own.recent.values())
            values |= self._fetch(LastValuesQuery(missing, 0 if items.in_memory else last, logs))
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

    def _fetch(self, query: LastValuesQuery) -> dict[str, Any]:
        """Return the value that each name had after its limit, leaving out those never set."""
        driver, run = self._driver, self._driver.run
        # A serial loop would not have begun the iterations that ran ahead, so they may never end.
        usual = run.workers.busy_seconds / max(1, run.done)
        driver.cancel_chunks(self.workers, _PATIENCE + 3 * usual)
        replies = driver.ask(dict.fromkeys(self.workers, query))
        everyone = replies.keys() >= self.workers
        values, earlier = dict[str, Any](), dict[int, dict[str, int]]()
        for name, limit in query.limits.items():
            found = ((reply.indices[name], worker) for worker, reply in replies.items())
            index, worker = max(found, default=(-1, 0))
            stopped_at, stopped_value = self.last_set.get(name, (-1, None))
            self._indices[name] = max(index, stopped_at)
            if any(index < span[-1] and span[0] <= limit for span in self._unknown):
                values[name] = NoValue.LOST
            elif stopped_at > index:
                is_reused = any(stopped_at in span for span in self._reused) and stopped_at <= limit
                values[name] = stopped_value if is_reused and everyone else NoValue.LOST
            elif index == limit >= 0:
                values[name] = replies[worker].values[name]
            elif index >= 0 or (not everyone and limit >= 0):
                values[name] = NoValue.LOST
                if everyone:  # An earlier iteration set it last, so its worker is asked again.
                    earlier.setdefault(worker, {})[name] = index
        again = {worker: query._replace(limits=limits) for worker, limits in earlier.items()}
        for reply in driver.ask(again).values():
            values |= reply.values
        return values
