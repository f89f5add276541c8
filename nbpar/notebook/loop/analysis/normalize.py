"""This module rewrites a comprehension, a loop over axes, or a nest of loops as one plain loop."""

import ast
import itertools
from collections.abc import Collection
from typing import Any, cast

from nbpar.notebook.source import Source
from . import syntax
from .carried_state import NameAnalysis
from .iterables import evaluate_again, is_repeatable
from .outline import Outline
from .values import is_kernel_only, is_progress_bar

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

RESULT, INDEX = "__nbpar_result", "__nbpar_index"
#: These take every item of a generator expression, so it may as well be a list.
_EXHAUSTING = syntax.words(
    "sum list tuple set frozenset dict sorted min max join extend update Counter fsum mean prod"
)
#: An outer loop with this many items for each worker keeps them all busy.
_ITEMS_PER_WORKER = 4


def comprehensions(node: ast.AST) -> list[Comprehension]:
    """Return the outermost comprehensions in the node that could be run as a loop."""
    if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp)):
        return [node]
    if isinstance(node, (*syntax.SCOPES, ast.While)):
        return []
    match node:
        case ast.Call(args=[ast.GeneratorExp() as first, *_]) if syntax.callee(node) in _EXHAUSTING:
            return [first]
    return [found for child in ast.iter_child_nodes(node) for found in comprehensions(child)]


def as_loop(node: Comprehension, namespace: dict[str, Any]) -> tuple[ast.For, Any, set[str]]:
    """Return an equivalent loop, the empty container that it fills as `RESULT`, and its targets."""
    node = syntax.copied(node)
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
    loop = cast(ast.For, body[0])
    targets = syntax.binds(*(part.target for part in node.generators))
    # The targets are globals while the loop runs, so rename those that a function would then see.
    lambdas = (part for part in ast.walk(loop) if isinstance(part, ast.Lambda))
    seen = NameAnalysis(Outline(loop), namespace).expand(syntax.reads(loop) - targets)
    seen |= syntax.reads(iterable, *lambdas)
    renamed = {name: _unused(f"__nbpar_{name}", namespace) for name in targets & seen}
    for part in ast.walk(loop):
        if isinstance(part, ast.Name):
            part.id = renamed.get(part.id, part.id)
        elif isinstance(part, ast.arg):
            part.arg = renamed.get(part.arg, part.arg)
    loop.iter = iterable
    return loop, empty, {renamed.get(name, name) for name in targets}


def _unused(name: str, namespace: dict[str, Any]) -> str:
    return _unused(f"{name}_", namespace) if name in namespace else name


class LoopRewriter:
    """This holds a loop and the value of its iterable, and rewrites the two to suit the workers."""

    def __init__(
        self, source: Source, loop: ast.For, items: Any, namespace: dict[str, Any]
    ) -> None:
        self.loop, self.items, self._source, self._namespace = loop, items, source, namespace

    def index_kernel_only_parts(self) -> dict[str, list[Any]]:
        """Replace the parts of items that cannot travel, such as axes, by an index into lists.

        Return the lists, by the names under which the new loop expects them in the notebook.
        """
        loop, namespace = self.loop, self._namespace
        sources = syntax.reads(loop.iter)
        if not any(is_kernel_only(namespace.get(name)) for name in sources):
            return {}
        if not is_repeatable(loop.iter, namespace) or sources & syntax.binds(*loop.body):
            return {}
        names = sorted(syntax.binds(loop.target))
        form = f"[({', '.join(names)},) for TARGET in __items]"
        try:
            items = evaluate_again(self._source, loop.iter, namespace)
            rows = self._evaluate(form, items, TARGET=loop.target)
        except Exception:
            return {}  # The loop will raise it again, in its turn.
        columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=False))
        indexed = [name for name, column in columns.items() if is_kernel_only(column)]
        if not indexed or is_progress_bar(self.items):
            return {}
        others = [name for name in names if name not in indexed]
        lookups = "".join(f"{name} = __nbpar_each_{name}[{INDEX}]\n" for name in indexed)
        body = syntax.template(lookups, loop.target) + loop.body
        self._replace([*others, INDEX], body, at=loop.target)
        self.items = list(zip(*(columns[name] for name in others), range(len(rows)), strict=True))
        return {f"__nbpar_each_{name}": columns[name] for name in indexed}

    def flatten(self, workers: int) -> None:
        """Merge in an inner loop that is the whole body, while there are too few items."""
        while len(self.loop.body) == 1 and isinstance(inner := self.loop.body[0], ast.For):
            if inner.orelse or syntax.can_break(*inner.body):
                return
            repeatable = is_repeatable(inner.iter, self._namespace)
            outer = self._items_if_fewer(_ITEMS_PER_WORKER * workers) if repeatable else None
            if outer is None or not self._is_independent(inner):
                return
            names = sorted(syntax.binds(self.loop.target, inner.target))
            form = f"[[({', '.join(names)},) for INNER in ITEMS] for OUTER in __items]"
            holes = {"INNER": inner.target, "ITEMS": inner.iter, "OUTER": self.loop.target}
            try:
                groups = self._evaluate(form, outer, **holes)
            except Exception:
                return  # The loop will raise it again, in its turn.
            if not groups or not all(groups):
                return
            self._replace(names, inner.body, at=self.loop)
            self.items = [item for group in groups for item in group]

    def _evaluate(self, form: str, items: Any, **holes: ast.expr) -> Any:
        holes = {name: syntax.copied(node) for name, node in holes.items()}
        function = syntax.expression(f"lambda __items: {form}", self.loop, **holes)
        return eval(self._source.compile(function), self._namespace)(items)

    def _replace(self, targets: list[str], body: syntax.Block, at: ast.AST) -> None:
        form = f"for {', '.join(targets)}, in ITEMS:\n BODY"
        self.loop = cast(ast.For, syntax.template(form, at, ITEMS=self.loop.iter, BODY=body)[0])

    def _items_if_fewer(self, limit: int) -> list[Any] | None:
        """Return the items, if there are fewer than ``limit`` and listing them has no effect."""
        items, node = self.items, self.loop.iter
        if type(items).__module__ in ("builtins", "numpy") and isinstance(items, Collection):
            return list(items) if len(items) < limit else None
        has_bar = any("tqdm" in name for name in syntax.reads(node))
        if type(items) in (enumerate, zip) and is_repeatable(node, self._namespace) and not has_bar:
            again = evaluate_again(self._source, node, self._namespace)
            return first if len(first := list(itertools.islice(again, limit))) < limit else None
        return None

    def _is_independent(self, inner: ast.For) -> bool:
        """Return whether the body leaves the outer targets and both sources of items alone."""
        analysis = NameAnalysis(Outline(self.loop), self._namespace)
        sources, outer = syntax.reads(inner.iter, self.loop.iter), syntax.binds(self.loop.target)
        changed = syntax.binds(*inner.body) | {write.name for write in syntax.writes(*inner.body)}
        if changed & outer or (sources - outer) & (analysis.carried.keys() | analysis.bound):
            return False
        held = analysis.objects_of(sources)
        iterators = any(hasattr(type(obj), "__next__") for obj in held)
        return not iterators and not any(each.overlaps(held) for each in analysis.mutated.values())
