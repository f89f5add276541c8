"""This module finds the statements in the user's source that may set something up in a library.

It looks only at syntax. `targets` later asks whether a statement's first name is a library's.
"""

import ast
import enum
import re
from collections.abc import Callable
from typing import NamedTuple

from nbpar.runtime.common.quiet import quietly
from . import history
from .paths import Access, Steps
from .verbs import verb_of

#: These magics run their text in the notebook.
_RUNNING_MAGICS = ("time", "timeit", "capture", "prun")
#: Only a call with such a name, and no arguments, is safe to make on the way to a setting.
_GETTER = re.compile(r"get_?(default_|global_)?(context|config|settings|options|registry)$")
#: A function with such a name returns an object that its library keeps.
_CURRENT = re.compile(r"get|cur|default|global|instance")
_DOTTED = re.compile(r"\w+(\.\w+)+")


class Form(enum.Enum):
    """This is what a statement does with the object that it names."""

    #: It assigns to the attribute or item, or deletes it.
    ASSIGNS = enum.auto()
    #: It calls the object, perhaps as a decorator or in a `with` statement.
    CALLS = enum.auto()
    #: It derives a class from the object.
    DERIVES = enum.auto()
    #: It may change any part of the object, as an assignment with a computed key does.
    HOLDS = enum.auto()
    #: It calls a library's method on one of the user's own objects, which travels by itself.
    CALLS_METHOD = enum.auto()
    #: It changes what a function returns, as in ``current().theme = x``. Only calling that function
    #: again could find the object, so this can only be warned of.
    CHANGES_RESULT = enum.auto()


class Effect(NamedTuple):
    """This is one such statement, with the name at which it starts and the steps from there."""

    form: Form
    name: str
    steps: Steps
    #: This is the text that a warning would quote. It is empty if the notebook may not have run it.
    quote: str
    line: int
    #: Whether it is in a function or a `%%nbpar` cell, so that a worker may run it.
    in_workers: bool
    #: This is the name at which a call's first argument starts, if it has one.
    argument: str = ""


class Findings(ast.NodeVisitor):
    """This is what one cell or script holds. ``to_python`` translates the text of a magic."""

    def __init__(self, source: str, to_python: Callable[[str], str] = str) -> None:
        self.statements: list[Effect] = []
        #: By the name that an import binds, the module and the name inside it, if there is one.
        self.imports: dict[str, tuple[str, str | None]] = {}
        #: These are the full names of everything that is imported, and the modules of `import *`.
        self.imported: list[str] = []
        self.starred: list[str] = []
        self.names_read: set[str] = set()
        #: These are the arguments of each `%run`. Its file may be different the next time.
        self.files_run: set[str] = set()
        self._to_python = to_python
        self._in_workers, self._quoting = False, True
        self._functions: dict[str, ast.FunctionDef] = {}
        self._read(source)

    def _read(self, source: str) -> None:
        try:
            with quietly():  # Running the cell has shown them already.
                tree = ast.parse(source)
            self.visit(tree)
        except (SyntaxError, ValueError, RecursionError):
            return

    def _add(self, form: Form, node: ast.expr, whole: ast.stmt | ast.expr | None) -> None:
        """Record what is done to ``node``. A warning quotes ``whole``, if there is one."""
        if not (chain := _chain(node)) and (accessor := _accessor(node)):
            # A method such as `set_index` may be called on a new object, for its result.
            is_setter = verb_of(_last_name(node)).changes_state
            if form is not Form.CALLS or (is_setter and _CURRENT.match(_last_name(accessor))):
                form, chain = Form.CHANGES_RESULT, _chain(accessor)
        if chain:
            quote = _shortened(ast.unparse(whole)) if whole and self._quoting else ""
            call = getattr(whole, "value", None)
            first = _chain(call.args[0]) if isinstance(call, ast.Call) and call.args else None
            where = node.lineno, self._in_workers
            self.statements.append(Effect(form, *chain, quote, *where, first[0] if first else ""))

    def _add_call(self, node: ast.expr, whole: ast.stmt | ast.expr | None) -> None:
        callee = node.func if isinstance(node, ast.Call) else node
        # Most calls in a function are its ordinary work.
        if not self._in_workers or verb_of(_last_name(callee)).changes_state:
            self._add(Form.CALLS, callee, whole)

    def _visit_worker_code(self, visit: Callable[[], None]) -> None:
        before, self._in_workers, self._quoting = (self._in_workers, self._quoting), True, False
        visit()
        self._in_workers, self._quoting = before

    def visit_Name(self, node: ast.Name) -> None:
        self.names_read.add(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.names_read.add(node.attr)
        self.visit(node.value)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self.imports[alias.asname or top] = alias.name if alias.asname else top, None
            self.imported.append(alias.name)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        if module := not node.level and node.module:
            self.imported += [module, *(f"{module}.{alias.name}" for alias in node.names)]
            self.starred += [module for alias in node.names if alias.name == "*"]
            self.imports |= {a.asname or a.name: (module, a.name) for a in node.names}

    def visit_Assign(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete) -> None:
        targets = list(node.targets) if isinstance(node, ast.Assign | ast.Delete) else [node.target]
        for target in targets:
            if isinstance(target, ast.Tuple | ast.List):
                targets += target.elts
            elif isinstance(target, ast.Subscript) and not _chain(target):
                self._add(Form.HOLDS, target.value, node)
            elif not isinstance(target, ast.Name):
                self._add(Form.ASSIGNS, target, node)
        value = getattr(node, "value", None)
        if isinstance(value, ast.Call) and verb_of(_last_name(value.func)).changes_state:
            self._add(Form.CALLS, value.func, None)  # A setter may return the old value.
        self.generic_visit(node)

    visit_AugAssign = visit_AnnAssign = visit_Delete = visit_Assign

    def visit_Call(self, node: ast.Call) -> None:
        """Find the calls that assign by name: `setattr`, and the forms of `unittest.mock.patch`."""
        called = _last_name(node.func)
        if isinstance(node.func, ast.Attribute) and _last_name(node.func.value) == "patch":
            called = f"patch.{called}"
        match called, node.args:
            case "setattr" | "patch.object", [holder, ast.Constant(str(name)), *_]:
                self._add(Form.ASSIGNS, ast.copy_location(ast.Attribute(holder, name), node), node)
            case "setattr" | "patch.dict" | "patch.multiple", [holder, *_]:
                self._add(Form.HOLDS, holder, node)
            case "patch", [ast.Constant(str(dotted)), *_] if _DOTTED.fullmatch(dotted):
                package, *names = dotted.split(".")
                self.imports[alias := f"<{package}>"] = package, None
                place: ast.expr = ast.Name(alias)
                for name in names:
                    place = ast.copy_location(ast.Attribute(place, name), node)
                self._add(Form.ASSIGNS, place, node)
        self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> None:
        match node.value:
            case ast.Call(ast.Name(name)) if name in self._functions and self._quoting:
                for statement in self._functions.pop(name).body:  # The notebook runs these too.
                    self.visit(statement)
            case ast.Call(
                ast.Attribute(_, "run_cell_magic" | "run_line_magic"),
                [ast.Constant(str(magic)), *_, ast.Constant(str(body))] as arguments,
            ):
                if magic in _RUNNING_MAGICS:
                    self._read(self._to_python(body))
                elif magic == "run" and body not in self.files_run:  # A file may run itself.
                    self.files_run.add(body)
                    for source in history.run_by_magic(body):
                        self._read(self._to_python(source))
                elif magic == "nbpar" and "--setup" in ast.unparse(arguments[1]):
                    self._quoting = False
                    self._read(self._to_python(body))
                elif magic == "nbpar":
                    self._visit_worker_code(lambda: self._read(self._to_python(body)))
            case ast.Call(ast.Call() as decorator):  # This is ``register("name")(value)``.
                self._add_call(decorator, node)
            case ast.Call():
                self._add_call(node.value, node)
        self.generic_visit(node)

    def visit_With(self, node: ast.With) -> None:
        for item in node.items:
            if isinstance(item.context_expr, ast.Call) and not item.optional_vars:
                self._add(Form.CALLS, item.context_expr.func, None)
        self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        for decorator in node.decorator_list:
            self._add_call(decorator, decorator)
        for base in node.bases:
            self._add(Form.DERIVES, base, None)
        self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        for decorator in node.decorator_list:
            self._add_call(decorator, decorator)
        self._visit_worker_code(lambda: self.generic_visit(node))
        self._functions[node.name] = node

    def visit_Lambda(self, node: ast.Lambda) -> None:
        if isinstance(node.body, ast.Call):
            self._visit_worker_code(lambda: self._add_call(node.body, None))
        self.generic_visit(node)


def _last_name(node: ast.expr) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _shortened(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:97]}..."


def _accessor(node: ast.expr) -> ast.expr | None:
    """Return ``a.b`` of ``a.b().c.d``, or None if there is no such call."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if isinstance(node, ast.Call) and not node.args and not node.keywords:
        return node.func
    return None


def _chain(node: ast.expr) -> tuple[str, Steps] | None:
    """Return the first name and the steps of ``a.b["c"].get_config().d``, or None for anything else."""
    step: tuple[Access, object]
    match node:
        case ast.Name(name):
            return name, ()
        case ast.Attribute(inner, name):
            step = Access.ATTRIBUTE, name
        case ast.Subscript(inner, ast.Constant(key)):
            step = Access.ITEM, key
        case ast.Call(inner, [], []) if _GETTER.match(_last_name(inner)):
            step = Access.CALL, None
        case _:
            return None
    start = _chain(inner)
    return start and (start[0], (*start[1], step))
