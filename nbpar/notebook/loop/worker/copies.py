"""Each worker can have its own copy of carried state, which it predicts before each chunk.

A chunk must begin in the state that the iterations before it leave, though other workers run those.
There are three ways to predict that state, and a loop uses as few of them as it needs:

- The worker runs the quick statements of the iterations that it skips, such as ``n //= 2``.
- It removes what a fit left in scikit-learn's estimators, since the next fit replaces that.
- It repeats the one iteration before its chunk, and discards the effects.

The prediction is never trusted. A chunk's result has digests of the state at its start and its end,
and the kernel accepts it only if it began as the chunk before it ended. The changes reach the
notebook's own objects as patches, like those to an item.
"""

import contextlib
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.iteration_log import CopyStates
from nbpar.notebook.loop.messages import WorkerProgram
from nbpar.notebook.loop.tracking import estimators, objects
from nbpar.notebook.loop.tracking.copied_objects import paths_in_copies
from nbpar.notebook.loop.tracking.digests import value_digest
from nbpar.notebook.loop.tracking.object_refs import ObjectPaths
from nbpar.notebook.loop.tracking.undo import Undo
from .recorder import Recorder
from .watched import Watched

#: Once looking after the copies has taken this long, it may take at most half of a worker's time.
_SLOW_SECONDS = 1.0


class WorkerCopies:
    """This is one worker's copies. ``items`` has all the loop's items, if predicting needs them."""

    def __init__(
        self, program: WorkerProgram, namespace: dict[str, Any], items: Sequence[Any] | None
    ) -> None:
        assert program.copies
        self._copies, self._namespace, self._items = program.copies, namespace, items
        self._temporaries = program.bound - {*program.copied, *program.private}
        self._catch_up = types.FunctionType(program.copies.catch_up, namespace)
        # An array that has a name of its own is only read, wherever else it is held.
        others = (namespace.get(name) for name in program.sent if name not in program.copied)
        named = {id(v) for v in others if objects.dense_bytes(v)} - set(map(id, self._roots()))
        names, without_fits = program.copied, program.copies.removes_fits
        self.paths = paths_in_copies(namespace, names, without_fits=without_fits, skip=named)
        self._estimators = [o for o in self.paths.objects() if estimators.fits_afresh(o)]
        self._remove_fits()
        self._undo = Undo(namespace, names)
        for name in names:
            self._undo.save(name, namespace[name])
        #: These objects were made before the chunk began. The kernel has its own by now.
        self.left_over: dict[int, Any] = {}
        #: The last chunk took this long besides its iterations.
        self.chunk_seconds = 0.0
        self._next, self._has_repeated, self._has_tried = 0, False, False
        self._initial = self._start = b""
        self._watched: Watched | None = None
        self._began = self._busy_seconds = self._own_seconds = 0.0

    def _roots(self) -> list[Any]:
        return [self._namespace.get(name) for name in self._copies.names]

    def _remove_fits(self) -> None:
        for estimator in self._estimators if self._copies.removes_fits else ():
            for name in estimators.fitted_names(estimator):
                del vars(estimator)[name]

    def _digest(self, shared: ObjectPaths) -> bytes:
        """Digest the values, and which of the objects that hold them are the notebook's own."""
        self._remove_fits()
        found = objects.walk(self._roots(), stop=lambda obj: id(obj) in shared)
        data = {id(o): o for o in found if id(o) not in shared and objects.is_data(o)}
        self.left_over = {key: obj for key, obj in data.items() if key not in self.paths}
        for estimator in self._estimators:  # A pipeline's fit replaces its list by an equal one.
            data.pop(id(vars(estimator).get("steps")), None)
        own = [key in self.paths and repr(self.paths.path_to(obj)) for key, obj in data.items()]
        return value_digest((self._roots(), own), shared)

    def begin(self, start: int, recorder: Recorder, repeat: Callable[[Any], None]) -> None:
        """Bring the copies to the state that is predicted for the iteration ``start``."""
        self._began, repeat_seconds = time.perf_counter(), 0.0
        self._initial = self._initial or self._digest(recorder.shared)
        # One chunk is predicted even if this worker had the one before, so that whether a loop is
        # refused does not depend on how soon the other workers start.
        is_trial, self._has_tried = (
            start >= 2 and not self._has_tried,
            self._has_tried or start >= 2,
        )
        self._has_repeated = self._copies.repeats and (is_trial or start not in (0, self._next))
        if start < self._next or self._has_repeated or is_trial:
            self._undo.restore()
            self._next = 0
        for index in (
            range(self._next, start - self._has_repeated) if self._copies.has_lines else ()
        ):
            self.catch_up(index, recorder)
        if self._has_repeated and self._items is not None:
            began, recorder.index = time.perf_counter(), start - 1
            repeat(self._items[start - 1])
            self._drop_temporaries()
            repeat_seconds = time.perf_counter() - began
        self._start = self._digest(recorder.shared)
        self.chunk_seconds = time.perf_counter() - self._began - repeat_seconds

    def catch_up(self, index: int, recorder: Recorder) -> None:
        """Run the quick statements of an iteration."""
        recorder.begin_iteration(index)
        with contextlib.suppress(Exception):  # The iteration itself will raise it.
            self._catch_up(None if self._items is None else self._items[index], recorder)
        self._drop_temporaries()

    def _drop_temporaries(self) -> None:
        for name in self._temporaries:
            self._namespace.pop(name, None)

    def watch(self, shared: ObjectPaths) -> Watched:
        """Prepare the copies for an iteration, and start watching them."""
        self._remove_fits()
        label = " or ".join(f"`{name}`" for name in self._copies.names)
        self._own_seconds += self._watched.seconds if self._watched else 0
        self._watched = Watched(label, self._roots, self.paths, shared)
        return self._watched

    def check_fits(self) -> None:
        if self._copies.removes_fits and any(map(estimators.continues, self._estimators)):
            raise CannotSplit("an estimator starts each fit from the one before")

    def end(self, end: int, shared: ObjectPaths) -> CopyStates | None:
        """Finish a chunk. Raise `CannotSplit` if the copies have cost more than they gain."""
        began, self._next = time.perf_counter(), end
        states = CopyStates(self._initial, self._start, self._digest(shared), self._has_repeated)
        now = time.perf_counter()
        self.chunk_seconds += now - began
        self._busy_seconds += now - self._began
        self._own_seconds += self.chunk_seconds
        if self._watched and self._own_seconds > max(_SLOW_SECONDS, self._busy_seconds / 2):
            problem = f"following the changes to {self._watched.label} takes longer than the work"
            raise CannotSplit(problem, name=self._copies.names[0], is_final=True)
        return states if self._copies.names else None
