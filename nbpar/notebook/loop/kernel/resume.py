"""This module keeps the records of the last cell that stopped, and hands them to `--resume`."""

import ast
from collections import Counter
from typing import Any

from nbpar import units
from nbpar.errors import LoopError, add_note
from nbpar.notebook.loop.analysis.sites import Site
from nbpar.notebook.loop.tracking.undo import Undo
from nbpar.runtime.run import reporter
from .loop_record import LoopRecord
from .refusals import cannot_resume
from .request import LoopRequest

#: A key is a loop's text, and a number that tells apart two loops with the same text.
_Key = tuple[str, int]
_stopped: dict[_Key, LoopRecord] = {}


def forget() -> None:
    _stopped.clear()


class CellRecords:
    """This has the records of a cell's loops. Used around the cell, it keeps them if that stops."""

    def __init__(self, request: LoopRequest, sites: list[Site]) -> None:
        self._request, self._sites = request, [site for site in sites if not site.is_repeated]
        self._records: dict[Site, LoopRecord] = {}
        self._handled: set[Any] = set()
        self._redos: list[Undo] = []
        self._old: dict[Site, LoopRecord] = {}
        if request.resumes:
            keys = self._keys()
            self._old = {site: _stopped[key] for site, key in keys.items() if key in _stopped}
            others = [record for key, record in _stopped.items() if key not in keys.values()]
            if not all(record.progress.has_ended for record in others):
                raise cannot_resume("it is not the loop that stopped, or its text has changed")
            if not self._old:
                hint = "there is nothing to resume, so every iteration is computed."
                reporter.choose(quiet=request.options.quiet).hint(hint)

    def _keys(self) -> dict[Site, _Key]:
        counts, keys = Counter[str](), {}
        for site in self._sites:
            counts[text := ast.dump(site.node)] += 1
            keys[site] = text, counts[text]
        return keys

    def prepare(self, site: Site) -> None:
        """Put the notebook in the state from which a stopped loop goes on."""
        if record := self._old.get(site):
            self._redos.append(record.prepare(site.node, self._handled))

    def begin(self, site: Site) -> LoopRecord | None:
        """Return the record for a loop that is about to run. One inside another loop has none."""
        if site.is_repeated:
            return None
        new = LoopRecord(self._request.namespace, self._request.options)
        self._records[site] = new if site in self._records else self._old.get(site, new)
        return self._records[site]

    def discard(self, site: Site) -> None:
        """Forget a loop that is to run in the kernel from its start."""
        if (record := self._records.pop(site, None)) and record.continues_at:
            raise cannot_resume("it can no longer be split")

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        records = {site: record for site, record in self._records.items() if record.items}
        if isinstance(error, LoopError):
            for redo in reversed(self._redos):
                redo.restore()
        elif records and (error or not all(r.progress.has_ended for r in records.values())):
            self._keep(records, error)
        elif _stopped and not error:
            for key in self._keys().values():
                _stopped.pop(key, None)

    def _keep(self, records: dict[Site, LoopRecord], error: BaseException | None) -> None:
        for record in records.values():
            record.note_cell()
        keys, not_reached = self._keys(), self._old.keys() - self._records.keys()
        _stopped.clear()
        _stopped.update({keys[site]: self._old[site] for site in not_reached})
        _stopped.update({keys[site]: record for site, record in records.items()})
        can_resume = all(record.can_resume for record in records.values())
        if error and can_resume and (count := sum(record.finished for record in records.values())):
            finished = units.count(count, "finished iteration")
            add_note(error, f"To reuse the {finished}, run the cell again with --resume.")
