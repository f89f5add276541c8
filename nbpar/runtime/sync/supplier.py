"""This module is the kernel's side of `requests`. It answers the workers of one run."""

import pickle
import re
from collections.abc import Callable
from typing import Any

from nbpar.errors import TransferError, warn
from nbpar.runtime.common.protocol import Kind, Message, Need
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.state import STATE
from nbpar.transfer.code import own_variables
from nbpar.transfer.code.variables import NOTEBOOK, Variable
from nbpar.transfer.explain import nature_of
from nbpar.transfer.held.offers import OFFERS
from nbpar.transfer.objects.type_checks import ATOMS, is_code
from nbpar.transfer.sender import Sender
from .libraries.tracker import TRACKER
from .setups import SETUPS

#: IPython keeps the history and its own helpers under these names.
_SHELL_NAME = re.compile(r"(_+|_i+|_i?\d+|_[iod]h|__\w+__|In|Out|exit|quit|get_ipython|open)$")
_REMEDY = "To have it run in each worker too, put it in a cell that starts with %%nbpar --setup, or in a function that you pass to nbpar.setup()."


def _unchanging(namespace: dict[str, Any]) -> dict[str, Any]:
    return {n: v for n, v in list(namespace.items()) if type(v) in ATOMS or is_code(v)}


class Supplier:
    """This holds the libraries' state and the set-ups as they were when the run began."""

    def __init__(self, sender: Sender, *, is_open_ended: bool, is_job: bool) -> None:
        """A run ``is_open_ended`` if further code may be sent later, as in a pool."""
        self._namespace, self._provided = sender.namespace, sender.provided
        self._remote = sender.remote
        #: For a job, these are the variables at its start that cost nothing to keep as they were.
        self._at_start = _unchanging(sender.namespace) if is_job else None
        self.libraries, self._taken = TRACKER.take(
            None if is_open_ended else sender.modules.mentioned
        )
        self._setups = {setup.key: setup for setup in SETUPS.entries}
        self.setups = list(self._setups)
        #: An answer is made once for all the workers, and what it refers to stays alive.
        self._answers: dict[str, Message] = {}
        self._senders: list[Sender] = []
        if state := STATE.run.process_state:
            # This process is itself a worker, and passes on what it has from its own kernel.
            own, given = self.libraries, state.library_state
            self.libraries = own._replace(
                snapshots=given.snapshots + own.snapshots, plugins=given.plugins + own.plugins
            )
            self.setups = state.setups + self.setups

    def answer(self, request: tuple[Any, ...]) -> Message:
        if request[0] is Need.NAMES:
            above = STATE.ask_kernel(request)
            own = [name for name in list(self._namespace) if not _SHELL_NAME.match(str(name))]
            return Message(Kind.SUPPLY, own + (above.body if above else []))
        need, key, *more = request
        if need is Need.HELD:
            offer = OFFERS.by_key.get(key)
            return Message(Kind.SUPPLY, None, [offer.payload(remote=self._remote)] if offer else ())
        has_it = key in (self._namespace if need is Need.NAME else {**self._taken, **self._setups})
        if not has_it:
            return STATE.ask_kernel(request) or Message(Kind.SUPPLY)
        if need is Need.WARNING:
            self._warn(key, *more)
            return Message(Kind.SUPPLY)
        if (text := repr(request)) not in self._answers:
            self._answers[text] = self._make_answer(need, key, *more)
        return self._answers[text]

    def _make_answer(self, need: Need, key: str, detail: Any = None) -> Message:
        if need is Need.DESCRIPTION:
            description = self._taken[key].snapshot.descriptions[detail]
            return Message(Kind.SUPPLY, pickle.dumps(description, 5))
        if need is Need.SETUP:
            return Message(Kind.SUPPLY, None, [self._setups[key].payload])
        if need is Need.NAME:
            if key in self._provided or own_variables.is_own(key, self._namespace[key]):
                return Message(Kind.SUPPLY)
            return self._pickled(Variable(key, self._value_of(key), NOTEBOOK, key), str)
        values = self._taken[key].snapshot.values
        # The error's own text has a route that runs through the library's private names.
        wanted = {number: values[number] for number in detail}
        return self._pickled(wanted, lambda error: f"a part of it {nature_of(error)}")

    def _value_of(self, name: str) -> Any:
        if self._at_start is None:
            return self._namespace[name]
        if name not in self._at_start:
            warn(
                f"The job looked up `{name}` by a name that it computed, and so got its present "
                f"value. For the value at the job's start, write `{name}` in the code."
            )
        return self._at_start.get(name, self._namespace[name])

    def _pickled(self, obj: object, reason_for: Callable[[TransferError], str]) -> Message:
        """Return an answer with the object, or else with the reason why it cannot be sent."""
        self._senders.append(sender := Sender(self._namespace, SEGMENT_CACHE))
        sender.remote, sender.provided, sender.keeps_identity = self._remote, self._provided, False
        try:
            sender.define(obj)
        except TransferError as error:
            return Message(Kind.SUPPLY, reason_for(error))
        return Message(Kind.SUPPLY, None, sender.definitions)

    def _warn(self, key: str, reason: str) -> None:
        setting, snapshot, quote = self._taken[key]
        registers = any(part.registers for part in snapshot.descriptions.values())
        if not reason and registers and TRACKER.may_be_taken_back(snapshot.target):
            return
        if quote and snapshot.target.looks_like_a_setting and not setting.is_reported:
            setting.is_reported = True
            if reason:
                warn(f"`{quote}` could not be copied to the workers: {reason}. {_REMEDY}")
            else:  # It may be in a branch that was not taken, or after a line that failed.
                doubt = "If that statement has run, the workers may lack its effect."
                warn(f"nbpar cannot see what `{quote}` sets. {doubt} {_REMEDY}")
