"""A recipe makes a definition again in another process, by running the statement that made it.

Some definitions cannot be copied attribute by attribute, because a library keeps part of them in C
or among its own locks and weak references. Only the library can make another. So the statement
travels with the values of the names that it reads, and the receiver runs it. `built_classes` and
`wrappers` decide when that is needed; every other definition is copied.

Those names may have changed since the statement ran. So the receiver compares the outline of what
it made with the original's, and raises if they differ. Two holes remain: a changed value that the
library keeps only in a private attribute is not noticed, and whatever else the body of such a class
does, such as printing, happens again in each worker.
"""

import builtins
import contextlib
import functools
import importlib
import linecache
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbpar.adapters.ipython_internals import cell_lines
from nbpar.errors import TransferError
from nbpar.transfer.code import sources
from nbpar.transfer.code.code_names import is_users_module, nested, users_file
from nbpar.transfer.code.statements import RESULT, WRAPPED, Statement
from nbpar.transfer.code.variables import Variable
from nbpar.transfer.objects import outlines
from nbpar.transfer.objects.type_checks import is_code
from .base import BasePickler, Unsendable

_NEW_LOCALS = 0x2  # This flag is set on a function's code, and not on that of a class's body.
#: A statement that mentions one of these may give another value each time.
_VARYING = {"random", "rand", "randn", "time", "now", "today", "uuid4", "environ", "getenv"}
MOVE_IT = "Define it at the top level of a cell, or in a module that you import."


class Steps(NamedTuple):
    """This is the part of a recipe that is the same whatever its names are bound to."""

    name: str
    code: CodeType
    #: This is the statement without comments or layout, which is what a stored digest covers.
    text: str
    #: These are the modules that the statement reaches as attributes of others.
    imports: tuple[str, ...]
    #: It needs the globals in `reads`. Its annotations name those in `annotated`.
    reads: tuple[str, ...]
    annotated: tuple[str, ...]
    #: This says whether the result must be compared with the original.
    checked: bool


@dataclass
class Recipe:
    """This is a compiled statement, with the namespace that it ran in."""

    steps: Steps
    scope: dict[str, Any]
    #: These are the values that it reads from elsewhere than the namespace.
    given: dict[str, Any] = field(default_factory=dict)

    def inputs(self) -> dict[str, Any]:
        names = *self.steps.reads, *self.steps.annotated
        return {name: self.scope[name] for name in names if name in self.scope} | self.given


#: A worker has no cells to search, so it keeps the recipe of each definition that it made.
_arrived: dict[int, Recipe] = {}


def arrived(definition: object) -> Recipe | None:
    """Return the recipe from which this process made a definition."""
    return _arrived.get(id(definition))


def write(
    statement: Statement,
    scope: dict[str, Any],
    given: Mapping[str, Any],
    *,
    postponed: bool,
    doubtful: bool = False,
) -> Recipe:
    """Return a statement's recipe. ``given`` has its local variables, and any replaced globals.

    It is ``doubtful`` if another statement could have made the definition.
    """
    local = statement.local_names
    wanted = statement.all_names | {*statement.annotation_names, WRAPPED}
    if local and statement.name not in statement.reads:
        wanted -= {statement.name}
    known = {name: given[name] for name in sorted(wanted & given.keys())}
    evaluated = set() if postponed else statement.evaluated_annotations - {statement.name}
    needed = [name for name in (*statement.reads, *sorted(evaluated)) if name not in known]
    for name in needed:
        gone = name not in scope and not hasattr(builtins, name) and name in statement.reads
        if name in local or gone:
            reason = f"has to be made again from its source, which reads `{name}`"
            raise Unsendable(f"{reason}, and that no longer exists", MOVE_IT)
    reads = tuple(dict.fromkeys(needed))
    skipped = {*known, statement.name, *local}
    # A word in an annotation's string may match an unrelated variable by chance.
    annotated = tuple(
        name
        for name in statement.annotation_names
        if name not in skipped and (name in statement.all_names or is_type_like(scope.get(name)))
    )
    values = {name: scope[name] for name in (*reads, *annotated) if name in scope} | known
    words = {word for chain in statement.dotted_names for word in chain.split(".")}
    varies = not _VARYING.isdisjoint(words | statement.all_names)
    steps = Steps(
        statement.qualname,
        statement.compile(tuple(name for name in known if name in local), postponed=postponed),
        statement.text,
        tuple(sorted(_submodules(statement, values))),
        reads,
        annotated,
        doubtful or varies or any(_may_change(v) for n, v in values.items() if n != WRAPPED),
    )
    return Recipe(steps, scope, known)


def has_postponed_annotations(scope: dict[str, Any], owner: Any) -> bool:
    """Return whether a definition was made after ``from __future__ import annotations``."""
    stored = vars(owner).get("__annotations__") if isinstance(owner, type) else None
    evaluated = any(type(annotation) is not str for annotation in (stored or {}).values())
    return not evaluated and sources.postpones_annotations(scope)


def is_type_like(value: Any) -> bool:
    """Return whether a value is a class, function, module or type expression, and so is not data."""
    return is_code(value) or type(value).__module__ in ("typing", "typing_extensions", "types")


def _may_change(value: Any) -> bool:
    if type(value) is FunctionType:
        return is_users_module(value.__module__)
    return bool(users_file(value)) or not is_type_like(value)


def _submodules(statement: Statement, values: dict[str, Any]) -> Iterator[str]:
    for chain in statement.dotted_names:
        root, _, rest = chain.partition(".")
        module = values.get(root)
        if isinstance(module, ModuleType) and (name := f"{module.__name__}.{rest}") in sys.modules:
            yield name


@dataclass
class Prepared:
    """This is a recipe as it travels. The receiver runs it only if it lacks the definition."""

    steps: Steps
    home: dict[str, Any]
    inputs: dict[str, Any]
    given: tuple[str, ...]
    #: These are the cells' entries in `linecache`, since a compiler may ask for the source.
    cells: dict[str, Any]

    def run(self) -> Any:
        linecache.cache.update(self.cells)
        for name in self.steps.imports:
            importlib.import_module(name)
        self.home.setdefault("__builtins__", builtins)
        results: dict[str, Any] = {}
        with _temporarily(self.home, self.inputs):
            try:
                exec(self.steps.code, self.home, results)
            except Exception as error:
                raise TransferError(
                    f"`{self.steps.name}` cannot be copied, and running its definition again raised "
                    f"{type(error).__name__}: {error}\n  Define it in a module that you import."
                ) from error
        return results[RESULT]

    def remember(self, made: Any) -> None:
        """Keep the recipe of what `run` made, so that this process can send it on."""
        given = {name: self.inputs[name] for name in self.given}
        # A definition that has no weak references can still go back, by its token.
        with contextlib.suppress(TypeError):
            weakref.finalize(made, _arrived.pop, id(made), None).atexit = False
            _arrived[id(made)] = Recipe(self.steps, self.home, given)


@contextlib.contextmanager
def _temporarily(namespace: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    before = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            namespace.pop(name, None)
        namespace.update(before)


def prepare(pickler: BasePickler, recipe: Recipe) -> tuple[Prepared, list[Any]]:
    """Return a recipe to pickle before its definition, and the variables to pickle after it."""
    steps, inputs = recipe.steps, recipe.inputs()
    for name in steps.annotated:
        # Two classes may name each other in annotations, and one of them has to be made first.
        if name not in steps.reads and id(inputs.get(name)) in pickler.unfinished:
            del inputs[name]
    # A library may look up the names in an annotation whenever it first needs them.
    later = [name for name in steps.annotated if not name.startswith("__")]
    reader = _code_that_reads(", ".join(later), steps.code.co_filename)
    home, variables = pickler.globals_of(reader, recipe.scope)
    for code in nested(steps.code):
        is_wrapper = code.co_name in steps.name.split(".")[:-1] and code in steps.code.co_consts
        if code.co_flags & _NEW_LOCALS and not is_wrapper:
            variables += pickler.globals_of(code, recipe.scope)[1]
    # As variables, the inputs are named in an error if one of them cannot be sent.
    named = {n: v if n == WRAPPED else Variable(n, v, watched=False) for n, v in inputs.items()}
    codes = steps.code, *(v.__code__ for v in inputs.values() if type(v) is FunctionType)
    files = [code.co_filename for code in codes]
    cells = {f: (sum(map(len, lines)), None, lines, f) for f in files if (lines := cell_lines(f))}
    return Prepared(steps, home, named, tuple(recipe.given), cells), variables


@functools.lru_cache(maxsize=256)
def _code_that_reads(names: str, filename: str) -> CodeType:
    return compile(f"[{names}]", filename, "eval")


def expected_outline(recipe: Recipe, definition: Any) -> dict[str, str]:
    return outlines.outline(definition) if recipe.steps.checked else {}


def confirm(made: Any, name: str, expected: dict[str, str]) -> None:
    """Raise if a definition that was made again differs from the original."""
    found = outlines.outline(made) if expected else {}
    if path := outlines.first_difference(expected, found):
        raise TransferError(
            f"`{name}` cannot be copied, and running its definition again gave another result.\n"
            f"  {name}{path} is {expected[path]} in the notebook, and {found[path]} in the worker.\n"
            "  If a variable that it reads has changed, run the cell that defines it again. "
            "Otherwise write that value into its definition."
        )
