"""This module rewrites a loop and its items, so that each item is what one iteration works on."""

import ast
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, cast

from nbpar.notebook.loop.messages import OWN_PREFIX
from nbpar.notebook.loop.tracking import estimators, objects
from nbpar.notebook.loop.tracking.values import is_figure_part, is_kernel_only, is_progress_bar
from nbpar.notebook.source import Source
from . import syntax
from .carried_state import NameAnalysis
from .copyable import is_fit
from .inlining import Inliner
from .iterables import evaluate_again, is_in_memory, is_repeatable
from .late_stores import LateStores
from .outline import Outline

_INDEX = f"{OWN_PREFIX}index"
#: An outer loop with this many items for each worker keeps them all busy.
_ITEMS_PER_WORKER = 4
#: A loop with more items than this is left as it is, and so many objects show what items hold.
_MOST_ITEMS, _SAMPLE = 100_000, 300


class LoopRewriter:
    """This holds a loop and the value of its iterable, and rewrites the two to suit the workers."""

    def __init__(
        self, source: Source, loop: ast.For, items: Any, namespace: dict[str, Any]
    ) -> None:
        self._bar = items if is_progress_bar(items) else None
        self._total = getattr(self._bar, "total", None)
        items = items if self._bar is None else items.iterable
        self.loop, self.items, self._source, self._namespace = loop, items, source, namespace
        #: This gives the original loop's items, also after they have been taken from an iterator.
        self._given = items
        self.has_new_items = False
        self._has_subscript = any(isinstance(n, ast.Subscript) for n in syntax.walk(*loop.body))
        #: The new loop sets these names, and expects these values in the notebook.
        self.added, self.lookups = set[str](), dict[str, Any]()

    def iterable(self, *, rewritten: bool) -> Any:
        """Return what the new loop, or else the original one, runs over, with its progress bar."""
        items = self.items if rewritten else self._given
        if self._bar is None:
            return items
        self._bar.iterable = items
        self._bar.total = len(items) if rewritten and self.has_new_items else self._total
        return self._bar

    def inline(self, functions: Collection[str]) -> None:
        if functions:
            inliner = Inliner(functions, self._namespace, syntax.binds(self.loop))
            self.loop = inliner.visit(syntax.copied(self.loop))
            self.added |= inliner.added
            self.lookups |= inliner.lookups

    def store_late(self) -> None:
        if self._has_subscript:
            moved = LateStores(self.loop, self._namespace)
            self.loop = moved.loop
            self.added |= moved.added

    def name_shapes(self) -> None:
        """Look up ``image.shape`` beforehand, if the body only sets elements of that array."""
        if not self._has_subscript:
            return
        writes, bound = syntax.writes(*self.loop.body), syntax.binds(self.loop)
        resized = {w.name for w in writes if w.method or not _is_element_store(w, self.loop)}
        for name in sorted({w.name for w in writes} - resized - bound):
            if type(self._namespace.get(name)) in objects.loaded("numpy", "ndarray"):
                loop = syntax.copied(self.loop)
                nodes = (n for s in loop.body for n in syntax.own_nodes(s))
                if places := [n for n in nodes if _is_shape_of(name, n)]:
                    self.lookups[new := f"{OWN_PREFIX}shape_{name}"] = self._namespace[name].shape
                    self.loop = syntax.with_name_for(places, new, loop)

    def flatten(self, workers: int) -> None:
        """Merge in an inner loop that is the whole body, while there are too few items."""
        while len(self.loop.body) == 1 and isinstance(inner := self.loop.body[0], ast.For):
            if inner.orelse or syntax.can_break(*inner.body):
                return
            repeatable = is_repeatable(inner.iter, self._namespace)
            outer = self._listed(_ITEMS_PER_WORKER * workers) if repeatable else None
            if outer is None or not self._is_independent(inner):
                return
            names = sorted(syntax.binds(self.loop.target, inner.target))
            form = f"[[({', '.join(names)},) for INNER in ITEMS] for TARGET in __items]"
            groups = self._evaluate(form, outer, INNER=inner.target, ITEMS=inner.iter)
            if not groups or not all(groups):
                return
            self._replace(names, inner.body, [item for group in groups for item in group])

    def take_own_elements(self, changed: Collection[str], excluded: Collection[str]) -> None:
        """Make ``arms[i]`` part of the item, if each iteration changes its own element."""
        if not self._has_subscript:
            return
        called = (s.value for s in syntax.walk(*self.loop.body) if isinstance(s, ast.Expr))
        methods = [call for call in called if syntax.callee(call) not in syntax.MUTATING_CALLS]
        methods += filter(is_fit, syntax.calls(*self.loop.body))
        roots = (syntax.root_of(call.func) for call in methods if isinstance(call, ast.Call))
        for name in sorted({*changed, *(r[0] for r in roots if r and r[1] > 1)} - {*excluded}):
            if (element := self._own_element(name)) and (rows := self._listed(_MOST_ITEMS)):
                names = sorted(syntax.binds(self.loop.target))
                form = f"[({', '.join(names)}, ELEMENT, KEY) for TARGET in __items]"
                rows = self._evaluate(form, rows, ELEMENT=element, KEY=element.slice)
                if rows and _are_separate(rows):
                    self.added.add(new := f"{OWN_PREFIX}{name}")
                    loop = syntax.copied(self.loop)
                    body = syntax.with_name_for(_elements_of(name, loop), new, loop).body
                    self._replace([*names, new], body, [row[:-1] for row in rows])

    def _own_element(self, name: str) -> ast.Subscript | None:
        """Return the ``name[key]`` that is the body's only use of a name, if the item gives the key."""
        whole, nodes = self._namespace.get(name), list(syntax.walk(*self.loop.body))
        is_array = type(whole) in objects.loaded("numpy", "ndarray")
        if not (is_array or type(whole) in (list, tuple, dict)) or is_kernel_only(whole):
            return None
        uses = [n for n in nodes if isinstance(n, ast.Name) and n.id == name]
        found = _elements_of(name, self.loop)
        if len(found) < len(uses) or len({ast.dump(node) for node in found}) != 1:
            return None
        element, key = found[0], found[0].slice
        is_plain = not any(
            isinstance(n, (ast.Call, ast.Slice, ast.NamedExpr)) for n in ast.walk(key)
        )
        from_item = syntax.reads(key) <= syntax.binds(self.loop.target) - syntax.binds(
            *self.loop.body
        )
        return element if is_plain and from_item and isinstance(element.ctx, ast.Load) else None

    def index_parts(self, excluded: Collection[str]) -> None:
        """Replace some parts of the items by an index into lists.

        Those are the parts that cannot travel, such as axes, and the models that several items
        share, of which each worker then gets one copy.
        """
        sources = [self._namespace.get(name) for name in syntax.reads(self.loop.iter)]
        sample = itertools.islice(objects.walk([self.items, *sources], 8), _SAMPLE)
        if not any(map(is_kernel_only, sources)) and not any(map(_may_need_index, sample)):
            return
        names = sorted(syntax.binds(self.loop.target))
        form = f"[({', '.join(names)},) for TARGET in __items]"
        if not (rows := self._evaluate(form, self._listed(_MOST_ITEMS) or ())):
            return
        columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
        lists = {name: f"{OWN_PREFIX}each_{name}" for name in names}
        indexed = [name for name in names if is_kernel_only(columns[name])]
        if not {*lists.values()} & {*excluded}:
            indexed += self._with_shared_models(columns)
        if indexed:
            others = [name for name in names if name not in indexed]
            lookups = "".join(f"{name} = {lists[name]}[{_INDEX}]\n" for name in indexed)
            body = syntax.template(lookups, self.loop.target) + self.loop.body
            items = zip(*(columns[name] for name in others), range(len(rows)), strict=True)
            self._replace([*others, _INDEX], body, list(items))
            self.lookups |= {lists[name]: columns[name] for name in indexed}
            self.added.add(_INDEX)

    def _with_shared_models(self, columns: dict[str, list[Any]]) -> list[str]:
        """Return the columns that hold models, if one is in two items or is used by name too."""
        analysis = NameAnalysis(Outline(self.loop), self._namespace)
        held = {name: list(map(_models_in, column)) for name, column in columns.items()}
        counts = Counter(
            key for row in zip(*held.values(), strict=True) for key in set().union(*row)
        )
        counts.update(_models_in(analysis.objects_of(analysis.used - analysis.bound)) & {*counts})
        is_shared = max(counts.values(), default=0) > 1
        return [name for name, each in held.items() if is_shared and any(each)]

    def _evaluate(self, form: str, items: Any, **holes: ast.expr) -> Any:
        holes = {
            name: syntax.copied(n) for name, n in (holes | {"TARGET": self.loop.target}).items()
        }
        function = syntax.expression(f"lambda __items: {form}", self.loop, **holes)
        try:
            return eval(self._source.compile(function), self._namespace)(items)
        except Exception:
            return None  # The loop will raise it again, in its turn.

    def _replace(self, targets: list[str], body: syntax.Block, items: list[Any]) -> None:
        form = f"for {', '.join(targets)}, in ITEMS:\n BODY"
        (loop,) = syntax.template(form, self.loop, ITEMS=self.loop.iter, BODY=body)
        self.loop, self.has_new_items = cast(ast.For, loop), True
        self.items = items

    def _listed(self, limit: int) -> list[Any] | None:
        """Return the items, if there are fewer than ``limit`` and listing them has no effect."""
        node, namespace = self.loop.iter, self._namespace
        items = self.items
        sources = {name for name in syntax.reads(node) if not is_kernel_only(namespace.get(name))}
        writes = {w.name for w in syntax.writes(*self.loop.body) if w.depth == 0}
        if type(items) is not range and sources & (syntax.binds(*self.loop.body) | writes):
            return None
        if not isinstance(items, Iterator):
            is_plain = is_in_memory(items) and isinstance(items, Collection)
            return list(items) if is_plain and len(items) < limit else None
        if is_repeatable(node, namespace):
            try:
                first = list(itertools.islice(evaluate_again(self._source, node, namespace), limit))
            except Exception:
                return None
            return first if len(first) < limit else None
        is_own = not any(isinstance(namespace.get(name), Iterator) for name in syntax.reads(node))
        is_lazy = any(syntax.callee(c) == "groupby" or c.keywords for c in syntax.calls(node)[:1])
        if not is_own or is_lazy or type(items) not in (zip, enumerate) or not is_in_memory(items):
            return None
        first = list(itertools.islice(items, limit))
        is_all = len(first) < limit
        self.items = self._given = first if is_all else itertools.chain(first, items)
        return first if is_all else None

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


def _elements_of(name: str, loop: ast.For) -> list[ast.Subscript]:
    found = (node for node in syntax.walk(*loop.body) if isinstance(node, ast.Subscript))
    return [node for node in found if getattr(node.value, "id", "") == name]


def _is_element_store(write: syntax.Write, loop: ast.For) -> bool:
    stores = _elements_of(write.name, loop)
    return any(write.node in (each, each.value) and type(each.ctx) is ast.Store for each in stores)


def _is_shape_of(name: str, node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ast.Name(whole), "shape", ast.Load()):
            return whole == name
    return False


def _may_need_index(obj: Any) -> bool:
    return is_figure_part(obj) or estimators.is_estimator(obj)


def _models_in(value: Any) -> set[int]:
    found = objects.walk([value], stop=objects.is_sealed)
    return {id(obj) for obj in found if estimators.is_estimator(obj)}


def _are_separate(rows: list[tuple[Any, ...]]) -> bool:
    """Return whether each row, which ends in an element and its key, has a key of its own."""
    keys = [row[-1] for row in rows]
    is_distinct = objects.is_simple(keys) and len(set(map(repr, keys))) == len(keys)
    return is_distinct or all(_models_in(row[-2]) for row in rows)
