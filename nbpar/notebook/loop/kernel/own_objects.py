"""This module finds the notebook's own objects for the workers' references, and protects them."""

import itertools
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import Conflict
from nbpar.notebook.loop.iteration_log import bodies
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.object_refs import COPY, DATASET, LOG, MEMBERS, ObjectPath, follow
from nbpar.notebook.loop.tracking.snapshot import Snapshot, rebound
from nbpar.notebook.loop.tracking.undo import Undo
from nbpar.notebook.loop.tracking.values import is_kernel_only, is_plotter
from .copies import KernelCopies
from .items import LoopItems


def _undo_for(plan: Plan) -> Undo:
    analysis, used, namespace = plan.analysis, plan.programs.used_in_kernel, plan.namespace
    undo = Undo(namespace, analysis.bound | analysis.set_by(used))
    reached = used if plan.program.may_mutate else used & analysis.carried.keys()
    reached = reached | {*plan.program.copied}
    for name in sorted(n for n in reached & namespace.keys() if not analysis.is_temporary(n)):
        if is_plotter(namespace[name]):
            undo.lasting_objects.append((name, object()))  # Each cell starts a new figure.
        elif is_kernel_only(namespace[name]):
            parts = itertools.islice(objects.walk([namespace[name]], 1), 2)
            undo.lasting_objects += [(name, part) for part in parts if is_kernel_only(part)]
        else:
            undo.save(name, namespace[name])
    return undo


class OwnObjects:
    """This knows the objects that both sides have, and what they were before the loop."""

    def __init__(self, plan: Plan, items: LoopItems) -> None:
        self._plan, self._items, self._namespace = plan, items, plan.namespace
        self._program = program = items.program
        self.copies, self.before = KernelCopies(plan), _undo_for(plan)
        #: This has the last log of each length, and so of each path through the body, with its
        #: index. A temporary that was stored from one is the same object when it is fetched.
        self.recent: dict[int, tuple[int, list[Any]]] = {}
        #: This gives, by id, each object that a log refers to, and its path.
        self.found: dict[int, tuple[Any, ObjectPath]] = {}
        #: Logs that are yet to be replayed refer to these items.
        self.items_used: set[int] = set()
        #: This has a part of the first item that may have been changed.
        self.changed_items: list[Any] = []
        self._roots = {**plan.namespace, DATASET: items.dataset, MEMBERS: items.members}
        self._members: dict[int, Any] = {}
        #: The workers read these variables and objects, and the kernel's program could change them.
        names = program.read_by_both if program.may_mutate else ()
        self._bindings = {name: plan.namespace[name] for name in names if name in plan.namespace}
        self._shared = Snapshot(self.copies.paths, figures=False)
        for name, value in self._bindings.items():
            self._shared.add(name, value, code=True)
        self._copied = Snapshot()
        self.watch_copied()

    def find(self, path: ObjectPath) -> Any:
        """Return the kernel's own object for a worker's reference."""
        if (key := path[0])[0] == LOG:
            return follow(bodies(dict(self.recent.values())[key[1]]), path[1:], {})
        found = self.copies.by_path[path] if key[0] == COPY else self._follow(key, path[1:])
        _, known = self.found.setdefault(id(found), (found, path))
        if key[0] == known[0][0] == "item" and key < known[0]:  # Several items may hold it.
            self.found[id(found)] = found, path
        return found

    def _follow(self, key: Any, steps: ObjectPath) -> Any:
        if isinstance(key, tuple):
            self.items_used.add(key[1])
            return follow(self._items[key[1]], steps, {})
        is_constant = key not in self._plan.split.read_early
        found = follow(self._roots[key], steps, self._members if is_constant else {})
        if is_constant and self._program.may_mutate and id(found) not in self._shared.seen:
            self._shared.add(key, found)
            self.before.save(key, found)
        return found

    def save_item(self, index: int) -> None:
        """Set an item's state aside, because its iteration may change it."""
        item = self._items[index]
        if not self.changed_items:
            parts = filter(objects.is_data, objects.walk([item], 1))
            self.changed_items = list(itertools.islice(parts, 1))
        self.before.save(self._plan.iterable_text, item, skip=self._items.shared)

    def forget_items_before(self, end: int) -> None:
        """Let go of the items that have had their turn, which may be a stream's large batches."""
        if not self._items.in_memory:
            found = self.found.items()
            self.found = {k: v for k, v in found if v[1][0][0] != "item" or v[1][0][1] >= end}

    def undo(self) -> set[str]:
        """Undo the iterations, and return the names of what could not be put back."""
        self.before.restore()
        opens = {"open"} & syntax.reads(*self._plan.split.in_kernel)
        return (self.before.lasting | opens) - self._plan.hidden

    def check_shared(self) -> None:
        """Raise `Conflict` if the kernel's program has changed something that the workers read."""
        names = [change.label for change in self._shared.changes(caches=True)]
        self._raise_for(names + rebound(self._bindings, self._namespace))
        self.check_copied()

    def watch_copied(self) -> None:
        """Take what the workers have copies of to be right as it is now."""
        if self._program.may_mutate and self._program.copied:
            self._copied = Snapshot(self._shared.seen, figures=False)
            for name in self._program.copied:
                self._copied.add(name, self._namespace.get(name))

    def check_copied(self) -> None:
        self._raise_for([change.label for change in self._copied.changes(caches=True)])

    def _raise_for(self, names: list[str]) -> None:
        if names:
            raise Conflict(
                f"its part in the notebook changes `{names[0]}`, which the workers read",
                "Store a copy, so that the carried state and what the workers read are apart.",
                self._plan.line_of(names[0].partition(".")[0]),
            )
