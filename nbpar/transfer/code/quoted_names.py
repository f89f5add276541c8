"""This module finds the notebook's variables that are named inside strings.

Libraries for formulas, SQL and expressions look names up in their caller's globals, so a worker
must have those variables before the call. But most strings are ordinary text, and a word in one
must not cost a large transfer or an import. So a word counts by the evidence for it:

=================================  ============================================================
The string                         What is sent
=================================  ============================================================
is printed, raised or a subscript  Nothing.
is SQL                             The frames and arrays that stand where a table does.
is a formula, such as ``y ~ x``    The data that it names, and the code that it calls.
is an expression                   The same if some call may evaluate it, or else small data.
is one word                        Data, if a query or formula has a gap that it could fill.
is in code that calls ``eval``     Whatever its words name.
=================================  ============================================================

The strings come from the code, the variables and the items. All these variables are optional, so
one that cannot be pickled is left out. A name that is put together at run time is not found.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbpar.transfer.objects.type_checks import ATOMS, is_array, is_code
from .code_names import names_in
from .code_strings import KEY, strings_in
from .string_syntax import WORD, Reading, Syntax, Term, read, read_constant
from .variables import is_small_constant

#: Functions with such names show a string, and those with the next may evaluate one.
_SHOWS = re.compile(
    r"p?print|display|write|warn|debug|info|warning|error|exception|critical|log|text|annotate"
    r"|set_description|.*(title|label|Error|Exception|Warning)"
)
_EVALUATES = re.compile(r"eval|formula|matri|expr", re.IGNORECASE)
_RUNS_PYTHON = frozenset({"eval", "exec", "globals"})
#: The class of a table has one of these attributes.
_TABLE_MARKS = "__arrow_c_stream__", "__dataframe__", "__array_interface__", "columns", "schema"
_SMALL_BYTES = 64 << 10
#: A function that mentions one of these may be handed a formula or a query to evaluate.
_EVALUATORS = re.compile(r"formula|dmatri|model_matrix|patsy|numexpr|duckdb|sql", re.IGNORECASE)


def may_quote_own_names(function: FunctionType) -> bool:
    """Return whether a library may look up the function's variables by the words in a string."""
    code, scope = function.__code__, function.__globals__
    names = names_in(code)
    used = (value for name in names.reads if is_code(value := scope.get(name)) or callable(value))
    homes = (str(getattr(value, part, "")) for value in used for part in ("__name__", "__module__"))
    texts = (text for text, use in strings_in(code).strings if not _SHOWS.fullmatch(use))
    return any(map(_EVALUATORS.search, (*names.mentioned, *code.co_varnames, *homes))) or any(
        read_constant(text).syntax in (Syntax.FORMULA, Syntax.SQL) for text in texts
    )


class QuotedNames:
    """This collects the strings of one run, and says which variables they may name."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        #: Each reading has a name of the notebook's, and comes with the use of its string.
        self._readings: dict[tuple[Reading, str], None] = {}
        self._words: dict[str, None] = {}
        self.has_code = False
        #: These say whether some call may evaluate a string, or only the ``@`` names in one.
        self._evaluates = self._queries = False
        #: A string of each of these kinds has a gap.
        self._gaps: set[Syntax] = set()

    def continued(self) -> QuotedNames:
        """Return a collection for more strings that the same code will get."""
        other = QuotedNames(self._namespace)
        other.has_code, other._gaps = self.has_code, set(self._gaps)
        other._evaluates, other._queries = self._evaluates, self._queries
        return other

    def add_code(self, code: CodeType) -> None:
        strings, called = strings_in(code)
        self.has_code = True
        self._evaluates = self._evaluates or any(map(self._may_evaluate, called))
        self._queries = self._queries or "query" in called
        runs_python = not _RUNS_PYTHON.isdisjoint(names_in(code).reads)
        for text, use in strings:
            if use and _SHOWS.fullmatch(use):
                continue
            if runs_python:
                self._words.update(dict.fromkeys(WORD.findall(text)))
            elif use != KEY:
                self._add(read_constant(text), use)

    def add_text(self, text: str) -> bool:
        """Add a string that is data, and return whether others like it are worth adding."""
        if text.isidentifier() and text not in self._namespace:
            return bool(self._gaps)
        reading = read(text)
        is_named = self._add(reading, "")
        if reading.syntax in (Syntax.SQL, Syntax.FORMULA):
            return True
        if reading.syntax is Syntax.EXPRESSION:
            return is_named or self._evaluates or self._queries
        return is_named and (self._evaluates or bool(self._gaps))

    def _add(self, reading: Reading, use: str) -> bool:
        if reading.has_gap and (reading.syntax is not Syntax.EXPRESSION or self._may_evaluate(use)):
            self._gaps.add(reading.syntax)
        if is_named := any(term.name in self._namespace for term in reading.terms):
            self._readings[reading, use] = None
        return is_named

    def _may_evaluate(self, function: str) -> bool:
        own = self._namespace.get(function)
        is_own = type(own) is FunctionType and own.__globals__ is self._namespace
        return bool(_EVALUATES.search(function)) and not is_own

    def terms(self) -> Iterator[Term]:
        """Yield the terms whose variables should be sent."""
        yield from map(Term, self._words)
        for reading, use in self._readings:
            for term in reading.terms:
                if term.name in self._namespace and self._is_wanted(term, reading, use):
                    yield term

    @property
    def has_strings(self) -> bool:
        return bool(self._readings or self._words)

    def forget_strings(self) -> None:
        """Forget the strings whose variables have been sent, as a long run has many."""
        self._readings, self._words = {}, {}

    def _is_wanted(self, term: Term, reading: Reading, use: str) -> bool:
        value, syntax = self._namespace[term.name], reading.syntax
        if syntax is Syntax.SQL:
            return _is_table(value)
        if term.is_marked or use == "query":
            return term.is_marked and (self._queries or self._evaluates)
        if syntax is Syntax.FORMULA or self._may_evaluate(use):
            return _fits(term, value)
        fills_a_term = bool(self._gaps - {Syntax.SQL})
        if syntax is Syntax.NAME:
            if (use == "table" or (Syntax.SQL in self._gaps and not use)) and _is_table(value):
                return True
            return fills_a_term and not use and _fits(term, value)
        if syntax is Syntax.PATH:
            names_only = all(t.name in self._namespace and not t.attributes for t in reading.terms)
            return names_only and self._evaluates and not use and _fits(term, value)
        if self._evaluates or fills_a_term:
            return _fits(term, value)
        if issubclass(type(value), ModuleType):
            return term.is_called and bool(term.attributes)
        return is_small_constant(value) or _is_small_array(value)


def _fits(term: Term, value: Any) -> bool:
    """Return whether a value can be what a term means. A plain term is more often a column."""
    if term.is_called or term.attributes:
        return bool(term.attributes) or callable(value)
    if issubclass(type(value), ModuleType):
        return False
    if type(value) in ATOMS or is_code(value) or isinstance(value, (list, tuple, dict, set)):
        return True
    return not callable(value)


def _is_table(value: Any) -> bool:
    if type(value) is dict:
        return is_array(next(iter(value.values()), None))
    return not is_code(value) and any(hasattr(type(value), mark) for mark in _TABLE_MARKS)


def _is_small_array(value: Any) -> bool:
    return is_array(value) and value.nbytes <= _SMALL_BYTES and not value.dtype.hasobject
