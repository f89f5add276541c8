"""This module keeps a worker's held values, and drops each one that a run has changed."""

import operator
from collections.abc import Collection
from typing import Any

from nbpar.errors import TransferError, warn
from nbpar.runtime.common.protocol import Need
from nbpar.runtime.common.state import STATE
from nbpar.runtime.sync import requests
from nbpar.transfer.held.offers import OFFERS, Reference
from .copies import CompiledCopy, HeldCopy, PinCopy, PlainCopy

_LATE_WARNING = (
    "An earlier call changed a worker's copy of a pinned object. The notebook's did not change, "
    "and the worker has been sent it again."
)


class HeldValues:
    """This has the copies by key, and knows which of them a run may have changed."""

    def __init__(self) -> None:
        self.copies: dict[str, HeldCopy] = {}
        #: These are the keys that the current run has used, and those that are yet to be checked.
        self._in_use: set[str] = set()
        self._unchecked: set[str] = set()
        #: These have not been checked since an unrelated run, which may have reached them somehow.
        self._doubtful: set[str] = set()
        #: These had been written to, which was found only after their run had ended.
        self._found_late: set[str] = set()
        #: Whether the current run has added a copy, which accounts for the worker's growth.
        self.has_grown = False
        OFFERS.open, OFFERS.reuse = self._open, self._reuse

    def keep_only(self, keys: Collection[str]) -> None:
        self.copies = {key: copy for key, copy in self.copies.items() if key in keys}

    def classes(self) -> set[type]:
        return {kind for copy in self.copies.values() for kind in copy.classes}

    def mappings(self) -> int:
        return sum(copy.mappings for copy in self.copies.values())

    def _open(self, facts: Reference, references: list[Any]) -> Any:
        if (key := facts.key) not in self._in_use:
            if key in self._found_late:
                self._found_late.remove(key)
                warn(_LATE_WARNING)
            self._check(self._doubtful & {key})
            copy = self.copies.pop(key, None)
            if copy and all(map(operator.is_, references, copy.references)):
                copy.note_classes(references)
            else:
                del copy
                if (answer := requests.ask(Need.HELD, key)) is None:
                    raise TransferError("A pinned object could not be fetched from the notebook.")
                payload, self.has_grown = answer.payloads[0], True
                copy = PlainCopy(payload) if facts.is_plain else PinCopy(payload, references)
            self.copies[key] = copy
            self._in_use.add(key)
            if facts.is_pin and STATE.run.globals:
                STATE.run.globals.receiver.pinned.add(id(copy.value))
        return self.copies[key].value

    def _reuse(self, key: str, written: list[str], new: Any) -> Any:
        self._in_use.add(key)
        if key not in self.copies:
            self.copies[key] = CompiledCopy(new, written)
        return self.copies[key].value

    def after_loading(self) -> None:
        for key in self._in_use:
            if isinstance(copy := self.copies[key], CompiledCopy):
                copy.begin_run()

    def end_run(self) -> set[int]:
        """Check the copies that cannot wait, and return the ids of the data that has changed."""
        self.keep_only([key for key, copy in self.copies.items() if not copy.has_changed_classes()])
        used, self._in_use = self._in_use & self.copies.keys(), set()
        self._doubtful = {
            k for k, copy in self.copies.items() if type(copy) is not CompiledCopy
        } - used
        self._unchecked = {key for key in used if self.copies[key].can_be_checked_later}
        changed = self._check(used - self._unchecked)
        return {id(copy.value) for copy in changed.values() if copy.is_written}

    def tidy_up(self) -> None:
        changed, self._unchecked = self._check(self._unchecked), set()
        self._found_late |= {key for key, copy in changed.items() if copy.is_written}

    def _check(self, keys: set[str]) -> dict[str, HeldCopy]:
        """Drop those of the copies that have changed, and return them by key."""
        changed = [key for key in keys & self.copies.keys() if self.copies[key].has_changed()]
        return {key: self.copies.pop(key) for key in changed}
