"""This module finds the statement that made a class or a wrapped function, and what it reads."""

import __future__

import ast
import copy
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from . import sources

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
#: A compiled statement leaves its value under the first name, and reads the function that its
#: decorators wrap from the second.
RESULT, WRAPPED = "__nbpar_result__", "__nbpar_wrapped__"


@dataclass(frozen=True)
class Statement:
    """This is a ``class`` or ``def`` statement, or the assignment of a call's result to a name."""

    node: Any
    name: str
    filename: str
    #: These are the class and function statements around it, outermost first.
    parents: tuple[Any, ...]

    @property
    def qualname(self) -> str:
        steps = (p.name + ".<locals>" * isinstance(p, _FUNCTIONS) for p in self.parents)
        return ".".join([*steps, self.name])

    @property
    def first_line(self) -> int:
        return int(min(n.lineno for n in (self.node, *getattr(self.node, "decorator_list", ()))))

    def contains(self, code: CodeType) -> bool:
        """Return whether a function's code was compiled from this statement."""
        within = self.first_line <= code.co_firstlineno <= self.node.end_lineno
        return within and self.filename in (code.co_filename, "<cell>")

    @functools.cached_property
    def members(self) -> set[str]:
        """Return the names that the body of a class statement binds."""
        return _bound(self.node.body) if isinstance(self.node, ast.ClassDef) else set()

    @functools.cached_property
    def local_names(self) -> set[str]:
        """Return the variables of the functions around the statement."""
        found: set[str] = set()
        for parent in self.parents:
            if isinstance(parent, _FUNCTIONS):
                found |= _bound(parent.body)
                found |= {n.arg for n in ast.walk(parent.args) if isinstance(n, ast.arg)}
        return found

    @functools.cached_property
    def reads(self) -> list[str]:
        """Return the names that the statement reads as it runs, apart from those in annotations."""
        return list(dict.fromkeys(_reads(self.node, set())))

    @functools.cached_property
    def evaluated_annotations(self) -> set[str]:
        """Return the names that Python reads to evaluate the annotations."""
        parts = (part for annotation in self._annotations() for part in ast.walk(annotation))
        return {part.id for part in parts if isinstance(part, ast.Name)} - self.members

    def _annotations(self) -> Iterator[ast.AST]:
        for node in ast.walk(self.node):
            if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
                yield annotation

    @functools.cached_property
    def called(self) -> list[ast.expr]:
        """Return what the statement calls as it runs, with its decorators."""
        return list(_called(self.node))

    @functools.cached_property
    def annotation_names(self) -> list[str]:
        """Return the names in the annotations, with those that are written inside strings."""
        return list(dict.fromkeys(n for a in self._annotations() for n in _names_in_annotation(a)))

    @functools.cached_property
    def all_names(self) -> set[str]:
        """Return every name that the statement or a function inside it may read."""
        return {node.id for node in ast.walk(self.node) if isinstance(node, ast.Name)}

    @functools.cached_property
    def dotted_names(self) -> set[str]:
        """Return the chains of attributes, such as ``a.b.c``, that the statement has."""
        chains = (ast.unparse(n) for n in ast.walk(self.node) if isinstance(n, ast.Attribute))
        return {chain for chain in chains if re.fullmatch(r"[\w.]+", chain)}

    @functools.cached_property
    def decorators_only(self) -> "Statement":
        """Return an assignment that applies this ``def``'s decorators to the function `WRAPPED`."""
        value: ast.expr = ast.Name(WRAPPED, ast.Load())
        for decorator in reversed(self.node.decorator_list):
            value = ast.copy_location(ast.Call(decorator, [value], []), decorator)
        node = ast.copy_location(ast.Assign([ast.Name(self.name, ast.Store())], value), self.node)
        return Statement(node, self.name, self.filename, self.parents)

    @functools.cached_property
    def text(self) -> str:
        """Return the statement without its comments and layout."""
        return ast.unparse(self.node)

    @functools.lru_cache(maxsize=256)  # noqa: B019  # Statements are cached with their cells anyway.
    def compile(self, parameters: tuple[str, ...], *, postponed: bool) -> CodeType:
        """Return code that sets `RESULT`. ``postponed`` leaves the annotations as strings.

        A statement from inside a function runs in a function, whose ``parameters`` stand for the
        variables that were around it.
        """
        if outer := [parent.name for parent in self.parents if isinstance(parent, _FUNCTIONS)]:
            names = ", ".join(parameters)
            call = f"{RESULT} = {outer[-1]}({names})"
            tree: Any = ast.parse(f"def {outer[-1]}({names}): return {self.name}\n{call}")
            tree.body[0].body.insert(0, copy.deepcopy(self.node))
        else:
            tree = ast.parse(f"{RESULT} = {self.name}")
            tree.body.insert(0, copy.deepcopy(self.node))
        flags = __future__.annotations.compiler_flag if postponed else 0
        code: CodeType = compile(
            ast.fix_missing_locations(tree), self.filename, "exec", flags, True
        )
        return code

    def local_values(self, functions: Iterable[dict[str, Any]]) -> dict[str, Any]:
        """Return the variables around the statement that closures or running calls still hold."""
        found: dict[str, Any] = {}
        outer = [parent for parent in self.parents if isinstance(parent, _FUNCTIONS)]
        for parent in outer:
            around = Statement(parent, parent.name, self.filename, ())
            frame: Any = sys._getframe()
            while frame and not (
                frame.f_code.co_name == parent.name and around.contains(frame.f_code)
            ):
                frame = frame.f_back
            found |= frame.f_locals if frame else {}
        for closure in functions:
            found |= closure
        return {name: value for name, value in found.items() if name in self.local_names}


def _bound(body: Iterable[ast.AST]) -> set[str]:
    found: set[str] = set()
    for node in body:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            found.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.AnnAssign) and node.value is None:
            continue
        elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
            found |= _bound(ast.iter_child_nodes(node))
    return found


def _reads(node: Any, hidden: set[str]) -> Iterator[str]:
    parts: Iterable[Any] = ast.iter_child_nodes(node)
    if isinstance(node, ast.Name):
        if isinstance(node.ctx, ast.Load) and node.id not in hidden:
            yield node.id
    elif isinstance(node, (*_FUNCTIONS, ast.Lambda)):
        parts = *getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults
    elif isinstance(node, ast.AnnAssign):
        parts = [node.value]
    elif isinstance(node, _COMPREHENSIONS):
        hidden = hidden | _bound(generator.target for generator in node.generators)
    elif isinstance(node, ast.ClassDef):
        parts = *node.decorator_list, *node.bases, *node.keywords
        for at, statement in enumerate(node.body):
            yield from _reads(statement, _bound(node.body[:at]))
    for part in filter(None, parts):
        yield from _reads(part, hidden)


def _called(node: Any) -> Iterator[ast.expr]:
    if isinstance(node, ast.Call):
        yield node.func
    if isinstance(node, ast.ClassDef):
        yield from node.decorator_list
    skipped = (
        node.body
        if isinstance(node, _FUNCTIONS)
        else [node.body]
        if type(node) is ast.Lambda
        else ()
    )
    for part in ast.iter_child_nodes(node):
        if part not in skipped:
            yield from _called(part)


def _names_in_annotation(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from _names_in_annotation(sources.parse(node.value))
    elif isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("Literal"):
        yield from (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    else:
        for part in ast.iter_child_nodes(node):
            yield from _names_in_annotation(part)


@functools.lru_cache(maxsize=128)
def _statements_in(source: sources.SourceText) -> list[Statement]:
    found = []

    def visit(node: ast.AST, parents: tuple[Any, ...]) -> None:
        match node:
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                found.append(Statement(node, node.name, source.filename, parents))
                parents = *parents, node
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                found.append(Statement(node, name, source.filename, parents))
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(child, parents)

    visit(sources.parse(source.text), ())
    return found


def binding(namespace: dict[str, Any], name: str) -> list[Statement]:
    """Return the statements that define or assign a name. The one that ran last comes last."""
    texts = sources.texts_of(namespace, name)
    return [s for source in texts for s in _statements_in(source) if s.name == name]


def defining(namespace: dict[str, Any], function: FunctionType) -> Statement | None:
    """Return a function's ``def`` statement."""
    code = function.__code__
    found = [s for s in binding(namespace, code.co_name) if isinstance(s.node, _FUNCTIONS)]
    matches = (s for s in found[::-1] if s.contains(code) and s.first_line == code.co_firstlineno)
    return next(matches, None)


def assigning(namespace: dict[str, Any], obj: object, form: type[ast.expr]) -> Statement | None:
    """Return the statement ``name = value`` that gave an object its name, if it has this form."""
    for name in [name for name, value in list(namespace.items()) if value is obj]:
        found = [statement for statement in binding(namespace, name) if not statement.parents]
        if found and isinstance(getattr(found[-1].node, "value", None), form):
            return found[-1]
    return None
