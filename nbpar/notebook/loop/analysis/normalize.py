"""Brings a comprehension, or a nest of loops, into the shape of one `for` loop."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Collection
from typing import Any

from nbpar.notebook.loop.kernel.items import again, is_repeatable
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.source import Source

from . import syntax
from .carried_state import NameAnalysis, is_kernel_only
from .outline import Outline

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

RESULT, INDEX = "__nbpar_result", "__nbpar_index"
#: These take every item of a generator expression, so it may as well be a list.
_EXHAUSTING = syntax.words(
    "sum list tuple set frozenset dict sorted min max join extend update Counter fsum mean prod"
)
#: An outer loop with this many items for each worker keeps them all busy.
_ENOUGH = 4


def comprehensions(node: ast.AST) -> list[Comprehension]:
    """The outermost ones, that could be run as a loop."""
    if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp)):
        return [node]
    if isinstance(node, (*syntax.SCOPES, ast.While)):
        return []
    match node:
        case ast.Call(args=[ast.GeneratorExp() as first, *_]) if syntax.callee(node) in _EXHAUSTING:
            return [first]
    return [found for child in ast.iter_child_nodes(node) for found in comprehensions(child)]


def as_loop(node: Comprehension, namespace: dict[str, Any]) -> tuple[ast.For, Any, set[str]]:
    """The loop, the empty result that it fills under the name `RESULT`, and its own names."""
    node = copy.deepcopy(node)
    iterable, node.generators[0].iter = node.generators[0].iter, ast.Constant(None)
    if isinstance(node, ast.DictComp):
        empty: Any = {}
        body = syntax.template(f"{RESULT}.update({{K: V}})", node.value, K=node.key, V=node.value)
    else:
        empty, method = (set(), "add") if isinstance(node, ast.SetComp) else ([], "append")
        body = syntax.template(f"{RESULT}.{method}(VALUE)", node.elt, VALUE=node.elt)
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = syntax.template("if TEST:\n BODY", test, TEST=test, BODY=body)
        holes = {"TARGET": clause.target, "ITEMS": clause.iter}
        body = syntax.template("for TARGET in ITEMS:\n BODY", node, BODY=body, **holes)
    (loop,) = body
    assert isinstance(loop, ast.For)
    own = syntax.binds(*(part.target for part in node.generators))
    # They are globals while the loop runs, so rename those that a function would then see.
    direct = syntax.reads(loop) - own
    seen = NameAnalysis(Outline(loop), namespace, frozenset()).through(direct) | syntax.reads(
        iterable
    )
    for part in ast.walk(loop):
        if isinstance(part, ast.Lambda):
            seen |= syntax.reads(part)
    renamed = {name: _unused(name, namespace) for name in own & seen}
    for part in ast.walk(loop):
        if isinstance(part, ast.Name):
            part.id = renamed.get(part.id, part.id)
        elif isinstance(part, ast.arg):
            part.arg = renamed.get(part.arg, part.arg)
    loop.iter = iterable
    return loop, empty, {renamed.get(name, name) for name in own}


def _unused(name: str, namespace: dict[str, Any]) -> str:
    name = f"__nbpar_{name}"
    while name in namespace:
        name += "_"
    return name


def with_fixtures_apart(
    source: Source, loop: ast.For, value: Any, namespace: dict[str, Any]
) -> tuple[ast.For, Any, dict[str, list[Any]]]:
    """For items with parts that cannot travel, such as axes: a loop that looks those up by index.

    Also returns the variables that it looks them up in.
    """
    unchanged: tuple[ast.For, Any, dict[str, list[Any]]] = loop, value, {}
    sources = syntax.reads(loop.iter)
    if not any(is_kernel_only(namespace.get(name)) for name in sources):
        return unchanged
    if not is_repeatable(loop.iter, namespace) or sources & syntax.binds(*loop.body):
        return unchanged
    names = sorted(syntax.binds(loop.target))
    form = f"lambda __items: [({', '.join(names)},) for TARGET in __items]"
    build = syntax.expression(form, loop, TARGET=copy.deepcopy(loop.target))
    try:
        rows = eval(source.compile(ast.Expression(build)), namespace)(
            again(source, loop.iter, namespace)
        )
    except Exception:
        return unchanged  # It will be raised again, in its turn.
    columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=False))
    apart = [name for name, column in columns.items() if is_kernel_only(column)]
    if not apart or objects.is_a(value, "tqdm.std", "tqdm"):
        return unchanged
    others = [name for name in names if name not in apart]
    lookups = "".join(f" {name} = __nbpar_each_{name}[{INDEX}]\n" for name in apart)
    form = f"for {', '.join([*others, INDEX])}, in ITEMS:\n{lookups} BODY"
    (indexed,) = syntax.template(form, loop.target, ITEMS=loop.iter, BODY=loop.body)
    assert isinstance(indexed, ast.For)
    items = list(zip(*(columns[name] for name in others), range(len(rows)), strict=True))
    return indexed, items, {f"__nbpar_each_{name}": columns[name] for name in apart}


def flattened(
    source: Source, loop: ast.For, value: Any, namespace: dict[str, Any], workers: int
) -> tuple[ast.For, Any]:
    """A perfect nest as one loop over tuples, if the outer loop alone would leave workers idle."""
    while len(loop.body) == 1 and isinstance(inner := loop.body[0], ast.For):
        if inner.orelse or syntax.breaks(inner.body) or not is_repeatable(inner.iter, namespace):
            break
        outer = _short(loop, value, namespace, source, _ENOUGH * workers)
        if outer is None or not _is_independent(loop, inner, namespace):
            break
        names = sorted(syntax.binds(loop.target, inner.target))
        form = f"[[({', '.join(names)},) for INNER in ITEMS] for OUTER in __outer]"
        holes = {"INNER": inner.target, "ITEMS": inner.iter, "OUTER": loop.target}
        build = syntax.expression(f"lambda __outer: {form}", loop, **copy.deepcopy(holes))
        try:
            groups = eval(source.compile(ast.Expression(build)), namespace)(outer)
        except Exception:
            break  # It will be raised again, in its turn.
        if not groups or not all(groups):
            break
        form = f"for {', '.join(names)}, in ITEMS:\n BODY"
        (flat,) = syntax.template(form, loop, ITEMS=loop.iter, BODY=inner.body)
        assert isinstance(flat, ast.For)
        loop, value = flat, [item for group in groups for item in group]
    return loop, value


def _short(
    loop: ast.For, value: Any, namespace: dict[str, Any], source: Source, enough: int
) -> list[Any] | None:
    """The outer items, if they are few and can be listed without a trace."""
    if objects.is_a(value, "tqdm.std", "tqdm"):
        return None
    if type(value).__module__ in ("builtins", "numpy") and isinstance(value, Collection):
        return list(value) if len(value) < enough else None
    has_bar = any("tqdm" in name for name in syntax.reads(loop.iter))
    if type(value) in (enumerate, zip) and is_repeatable(loop.iter, namespace) and not has_bar:
        first = list(itertools.islice(again(source, loop.iter, namespace), enough))
        return first if len(first) < enough else None
    return None


def _is_independent(loop: ast.For, inner: ast.For, namespace: dict[str, Any]) -> bool:
    """Whether the body leaves the outer variables and both sources of items alone."""
    analysis = NameAnalysis(Outline(loop), namespace, frozenset())
    sources = syntax.reads(inner.iter) | syntax.reads(loop.iter)
    outer = syntax.binds(loop.target)
    changed = syntax.binds(*inner.body) | {w.name for s in inner.body for w in syntax.writes(s)}
    if changed & outer or (sources - outer) & (analysis.carried.keys() | analysis.bound):
        return False
    held = [obj for name in sources for obj in analysis.reachable(name).objects]
    iterators = any(hasattr(type(obj), "__next__") for obj in held)
    return not iterators and not any(land.meets(held) for land in analysis.mutated.values())
