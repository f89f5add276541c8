"""This module finds what must be sent beside the globals that the code reads.

That is the variables that strings name (`code.quoted_names`), and the notebook's `hash` and the
order of its sets (`hashing`). The sender shows it each piece of code, variable and list of items.
"""

import sys
from collections.abc import Container
from types import CodeType, FunctionType
from typing import Any

from .code.code_names import is_users_class
from .code.modules import ReachedModules, calls_hash
from .code.quoted_names import QuotedNames
from .code.variables import NOTEBOOK, Variable
from .hashing.ordered_sets import InOrder, needs_order
from .hashing.string_hash import own_hash
from .objects.search import Search


def _is_task(kind: type) -> bool:
    return str(kind.__module__).startswith("nbpar.runtime.")


def with_ordered_sets(value: Any, passed_over: Container[int] = ()) -> Any:
    """Return what to pickle so that a value's sets arrive in their order."""
    found = Search(needs_order, is_users_class, passed_over).find(value)
    return InOrder(value, found) if found else value


class Extras:
    """This collects the extras of one sender."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self.quoted = QuotedNames(namespace)
        #: This says whether sets are put in order outside the globals too. Items need no order.
        self.orders_arguments = True
        #: These are the ids of the objects that travel as pins, whose sets are in order already.
        self.pinned: Container[int] = ()
        self._calls_hash = False
        #: These are the ids of the sets that the user passed as arguments.
        self._argument_sets: set[int] = set()
        #: The strings in these values are read once all the code is known, which says how.
        self._unread: list[Any] = []

    def note_code(self, code: CodeType) -> CodeType:
        self.quoted.add_code(code)
        self._calls_hash = self._calls_hash or calls_hash(code)
        return code

    def note_argument(self, value: Any) -> None:
        if self.orders_arguments and id(value) not in self.pinned and needs_order(value):
            self._argument_sets.add(id(value))

    def note_items(self, items: Any) -> bool:
        """Read the strings in some items, and return whether they may name a variable."""
        return self.quoted.has_code and self._read_strings(items)

    @property
    def may_need_more(self) -> bool:
        return self._calls_hash or self.quoted.has_strings or bool(self._unread)

    def note_sent(self) -> None:
        """Note that all the extras so far are in the definitions."""
        self.quoted.forget_strings()

    def _read_strings(self, value: Any) -> bool:
        if type(value) is range or type(value) is FunctionType:
            return False
        add = self.quoted.add_text
        return bool(
            Search(lambda part: type(part) is str and add(part), is_users_class).find(value)
        )

    def prepared(self, variable: Variable) -> Any:
        """Note a variable that is being pickled, and return what to pickle as its value."""
        self._unread.append(value := variable.value)
        if variable.home is None and not self.orders_arguments:
            return value
        return with_ordered_sets(value, self.pinned)

    def with_ordered_arguments(self, task: Any) -> Any:
        """Return what to pickle for a task, which holds its arguments apart from any variable."""
        if not (wanted := self._argument_sets):
            return task
        found = Search(lambda part: id(part) in wanted, _is_task).find(task)
        return InOrder(task, found) if found else task

    def quoted_names(self, modules: ReachedModules) -> list[str]:
        """Return the names in the strings so far, and tell ``modules`` of their attributes."""
        unread, self._unread = self._unread, []
        for value in unread if self.quoted.has_code else ():
            self._read_strings(value)
        terms = list(self.quoted.terms())
        if attributes := frozenset(name for term in terms for name in term.attributes):
            modules.add_names(attributes, direct=True)
        return [term.name for term in terms]

    def hash_variables(self, modules: ReachedModules, provided: Container[str]) -> list[Variable]:
        """Return the notebook's `hash` as a global of each namespace whose code calls it."""
        homes: list[Any] = [sys.modules.get(name) for name in sorted(modules.hashing)]
        homes = [module for module in homes if module and "hash" not in vars(module)]
        if self._calls_hash and "hash" not in self._namespace and "hash" not in provided:
            homes.append(NOTEBOOK)
        return [Variable("hash", own_hash(), home, "hash", watched=False) for home in homes]
