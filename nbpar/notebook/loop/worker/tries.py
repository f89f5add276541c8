"""This module runs an iteration that needs more than a call: watching, probing or another try."""

import traceback
import types
from typing import Any

from nbpar.errors import add_note
from nbpar.notebook.loop.errors import CannotSplit, describe_failure
from nbpar.notebook.loop.iteration_log import LogEvent
from nbpar.notebook.loop.tracking.object_refs import ObjectPaths
from nbpar.notebook.loop.tracking.undo import Undo
from .copies import WorkerCopies
from .recorder import Recorder
from .watched import Watched


class Tries:
    """This runs iterations. Only a worker's first looks for changes after each statement."""

    def __init__(self, recorder: Recorder, copies: WorkerCopies | None, dataset: Any) -> None:
        self._recorder, self._copies, self._dataset = recorder, copies, dataset
        self._program, self._namespace = program, namespace = recorder.program, recorder.namespace
        self.body = types.FunctionType(program.code, namespace)
        self._next_body = types.FunctionType(program.probing_code, namespace)
        self._may_undo = bool(program.retries or program.collects)

    @property
    def are_plain(self) -> bool:
        """Return whether calling `body` is all that an iteration needs from now on."""
        is_simple = self._program.simple_items and not self._program.copies
        return self._next_body is self.body and is_simple and not self._may_undo

    def run(self, item: Any, index: int, paths: ObjectPaths | None) -> None:
        """Run an iteration. If the item can change, ``paths`` has its objects."""
        recorder, program, copies = self._recorder, self._program, self._copies
        body, self._next_body, start = self._next_body, self.body, len(recorder.log)
        recorder.begin_iteration(index)
        watched = [copies.watch(recorder.shared)] if copies and program.copied else []
        if paths is not None:
            watched.append(Watched("the loop's item", lambda: [item], paths, recorder.shared))
        if watched:
            recorder.watch(watched)
        undo = self._undo_for(watched) if self._may_undo else None
        for tries in range(1, program.retries + 2):
            try:
                body(self._looked_up(item), recorder.log.append, recorder)
                break
            except BaseException as error:
                recorder.raised()
                is_final = tries > program.retries and not program.collects
                if is_final and tries > 1:
                    add_note(error, f"The iteration was tried {tries} times.")
                if (
                    is_final
                    or not undo
                    or recorder.cannot_split
                    or not isinstance(error, Exception)
                ):
                    recorder.ends(error)
                    break
                failure = describe_failure(error, self._line_of(error))
                self._take_back(undo, start)
        else:
            if copies:  # The other workers count on its quick statements.
                copies.catch_up(index, recorder)
                recorder.rewind(start)
            recorder.emit(LogEvent("failed", (failure, False)))
        try:
            if copies:
                copies.check_fits()
        except CannotSplit as reason:
            recorder.stop(reason)

    def repeat(self, item: Any) -> None:
        """Run an iteration that another worker has, only for what it does to the copies."""
        recorder = self._recorder
        recorder.begin()
        recorder.begin_iteration(recorder.index)
        recorder.is_repeating = True
        try:
            self.body(self._looked_up(item), recorder.log.append, recorder)
        except BaseException:  # The worker that has this iteration reports that.
            recorder.caught(None)
        recorder.is_repeating = False
        recorder.rewind(0)

    def _looked_up(self, item: Any) -> Any:
        return item if self._dataset is None else self._dataset[item]

    def _line_of(self, error: BaseException) -> int:
        codes = self._program.code, self._program.probing_code
        steps = traceback.walk_tb(error.__traceback__)
        return next((line for frame, line in steps if frame.f_code in codes), 0)

    def _undo_for(self, watched: list[Watched]) -> Undo:
        undo = Undo(self._namespace, self._program.bound)
        for each in watched:
            undo.save(each.label, each.roots(), skip=self._recorder.shared)
        return undo

    def _take_back(self, undo: Undo, start: int) -> None:
        undo.restore()
        self._recorder.rewind(start)
        try:
            for each in self._recorder.watched:
                each.start_again()
        except CannotSplit as reason:
            self._recorder.stop(reason)
