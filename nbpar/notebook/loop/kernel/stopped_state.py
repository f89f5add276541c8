"""This module puts the notebook in the state from which a stopped loop can go on.

The cell is run again, and may or may not set its variables anew before the loop. So what is still
as the stopped loop left it is first put back as it was before that loop. The finished iterations
are then *replayed* from their logs.

A file, a figure or very large data cannot be put back, and very large logs are not kept. Then the
loop *continues* instead: its variables get the values that they had when it stopped.
"""

import ast
import os
from collections.abc import Iterable
from typing import Any, cast

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.carried_state import NameAnalysis
from nbpar.notebook.loop.analysis.comprehensions import RESULT
from nbpar.notebook.loop.analysis.outline import Outline
from nbpar.notebook.loop.messages import is_own_name
from nbpar.notebook.loop.tracking import object_state
from nbpar.notebook.loop.tracking.snapshot import MISSING, same
from nbpar.notebook.loop.tracking.undo import States, Undo
from nbpar.notebook.loop.tracking.values import is_for_drawing, is_kernel_only
from .own_objects import OwnObjects
from .refusals import cannot_resume
from .summary import listed


def _size_of(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else -1


class StoppedState:
    """This has a loop's carried variables and their objects, before the loop and at its stop."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace, self._before = namespace, Undo(namespace, ())
        self._changed_items: list[Any] = []
        self._bindings: dict[str, Any] = {}
        self._states: States = {}
        #: This gives the size of each file that the kernel appended to.
        self._sizes: dict[str, int] = {}

    @property
    def has_lasting_effects(self) -> bool:
        """Return whether the loop appended to a file, or changed what cannot be put back."""
        lasting = (obj for _, obj in self._before.lasting_objects if type(obj) is not object)
        return bool(self._sizes) or any(not is_for_drawing(obj) for obj in lasting)

    def note_loop(
        self, names: Iterable[str], own: OwnObjects, appended: set[str], *, has_continued: bool
    ) -> None:
        """Note a loop that has just stopped or ended, while nbpar's own variables are still set."""
        self._bindings = {name: self._namespace.get(name, MISSING) for name in names}
        self._sizes |= dict.fromkeys(appended, -1)
        self._changed_items = own.changed_items or self._changed_items
        if not has_continued:
            self._before = own.before

    def note_cell(self) -> None:
        """Note the state in which the cell has left the loop's variables, objects and files."""
        users = (name for name in self._bindings if not is_own_name(name))
        self._bindings |= {name: self._namespace.get(name, MISSING) for name in users}
        self._states = self._before.present_states()
        self._sizes = {path: _size_of(path) for path in self._sizes}

    def prepare(
        self, node: ast.For | ast.expr, handled: set[Any], *, can_continue: bool, has_logs: bool
    ) -> tuple[bool, Undo]:
        """Get ready to go on. Return whether the loop continues, and how to take this back.

        ``handled`` has the names and ids that an earlier loop of the cell has already put back.
        """
        namespace, reached = self._namespace, self._reached_from(node)
        states = self._untouched_states(reached - handled)
        redo = Undo(namespace, self._bindings, states)
        lasting = {name for name, obj in self._before.lasting_objects if id(obj) in reached}
        lasting |= {os.path.basename(p) for p, size in self._sizes.items() if _size_of(p) == size}
        continues = bool(lasting or not has_logs) and can_continue and self._is_intact(reached)
        if continues:
            self._restore_variables(own=False)
        elif lasting:
            problem = f"its effects on {listed(lasting)} cannot be taken back, and would be doubled"
            remedy = "Above the loop, delete the file or make the figure anew, and resume again."
            raise cannot_resume(problem, remedy)
        else:
            untouched = {n for n, v in self._bindings.items() if same(v, namespace.get(n, MISSING))}
            self._before.restore((untouched | states.keys()) - handled)
        handled.update(self._bindings, self._states)
        return continues, redo

    def restore_own_variables(self) -> None:
        """Give a comprehension that continues the results that it had."""
        self._restore_variables(own=True)

    def _restore_variables(self, *, own: bool) -> None:
        for name, value in self._bindings.items():
            if value is not MISSING and (name == RESULT if own else not is_own_name(name)):
                self._namespace[name] = value

    def _reached_from(self, node: ast.For | ast.expr) -> set[int]:
        """Return the ids of the objects that a loop or a comprehension can reach now."""
        body = [node] if isinstance(node, ast.stmt) else syntax.template("X", node, X=node)
        (loop,) = syntax.template("for _ in ():\n BODY", node, BODY=body)
        analysis = NameAnalysis(Outline(cast(ast.For, loop)), self._namespace)
        used = (name for name in analysis.used if not analysis.is_temporary(name))
        return set(map(id, analysis.objects_of(used)))

    def _untouched_states(self, keys: set[int]) -> States:
        """Return the states at the stop of these objects. Raise if one has been edited since."""
        found = {}
        for key in self._states.keys() & keys:
            name, (obj, *_) = name_and_patch = self._states[key]
            if object_state.is_current(name_and_patch[1]):
                found[key] = name_and_patch
            elif type(obj) not in (list, dict, set) or obj:  # To empty it is to set it anew.
                problem = f"`{name}` has been changed since it stopped"
                raise cannot_resume(problem, "Make it anew in the cell, above the loop.")
        return found

    def _is_intact(self, reached: set[int]) -> bool:
        """Return whether all that the finished iterations did is still there to be built on."""
        needed = [obj for _, obj in self._before.lasting_objects if is_kernel_only(obj)]
        return (
            reached.issuperset(map(id, needed + self._changed_items))
            and all(_size_of(path) == size for path, size in self._sizes.items())
            and all(object_state.is_current(patch) for _, patch in self._states.values())
        )
