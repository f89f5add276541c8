"""This module finds the places in a cell that could be split, and puts calls of a hook there.

    for x in xs: ...            for x in HOOK.loop(0, xs): ...
    [f(x) for x in xs]          HOOK.comprehension(1, xs)
    list(map(f, xs))            list(HOOK.comprehension(2, xs, f))
    df.apply(f, axis=1)         HOOK.method(3, df)(f, axis=1)

A loop's hook returns no items once it has run the loop itself. Otherwise it returns them all, and
the loop runs as it was written, with the hooks of the places inside it.
"""

import ast
import copy
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from nbpar.notebook.loop.messages import OWN_PREFIX
from nbpar.notebook.name_usage import RESOURCES, SETTINGS
from . import symbols, syntax
from .comprehensions import FUNCTION

HOOK = f"_{OWN_PREFIX}cell"
#: These take every item of an iterator, so it may as well be a list.
_EXHAUSTING = syntax.words(
    "sum list tuple set frozenset dict sorted min max join extend update Counter fsum mean prod "
    "median deque fromiter array asarray concat DataFrame Series"
)
#: These would not look inside a generator, which is never what their caller meant.
NEED_A_LIST = syntax.words("array asarray")
_APPLYING = syntax.words("apply progress_apply map")
#: What these managers do either reaches the workers, or concerns only the notebook's part.
_HARMLESS = (RESOURCES | SETTINGS) | syntax.words(
    "tqdm trange suppress nullcontext redirect_stdout redirect_stderr PdfPages ExcelWriter connect "
    "NamedTemporaryFile config_context rc_context chdir"
)


@dataclass(eq=False)
class Site:
    """This is a loop, a comprehension, or a call of `apply`, as it was before any hook."""

    node: Any
    has_work: bool
    #: This is the call that takes a generator's items.
    consumer: str = ""
    #: These are the nearest loop around it, and the lines of the `with` blocks that may matter.
    outer: "Site | None" = None
    is_repeated: bool = False
    with_lines: tuple[int, ...] = ()
    inner: list["Site"] = field(default_factory=list)

    @property
    def is_apply(self) -> bool:
        return isinstance(self.node, ast.Call)

    @property
    def only_constructs(self) -> bool:
        """Return whether this is a comprehension that calls only classes, going by their names."""
        if not isinstance(self.node, syntax.COMPREHENSIONS):
            return False
        calls = {*syntax.calls(self.node)} - {*syntax.calls(self.node.generators[0].iter)}
        slow = [syntax.callee(call) for call in calls if symbols.could_be_slow(call, ())]
        return bool(slow) and all(name[:1].isupper() for name in slow)


def choose(found: list[Site], cell: ast.Module) -> tuple[set[Site], Site | None]:
    """Return the places that are worth splitting, and the one that the cell is about, if any."""
    working = [site for site in found if site.has_work]
    working = [site for site in working if not site.only_constructs] or working
    outermost = [site for site in found if not site.outer]
    top = [site for site in outermost if site.node in cell.body]
    main = [site for site in working if not site.outer] or top or outermost
    if len(top) == 1 and not top[0].has_work and top != main:
        return {*working}, None  # The work is in what prepares the cell's loop, or follows it.
    return ({*working, *main}, main[0]) if len(main) == 1 else ({*working}, None)


class SiteFinder(ast.NodeTransformer):
    """This lists a cell's places in ``sites``, and returns a tree with their hooks.

    ``defined`` has the names to which the user has given a meaning of their own. With
    ``announces``, the hook's `before` is called before each place's iterable is evaluated.
    """

    def __init__(self, defined: Container[str], *, announces: bool = False) -> None:
        self.sites: list[Site] = []
        self._defined, self._announces = defined, announces
        self._outer: Site | None = None
        self._repeats, self._with_lines = False, tuple[int, ...]()

    def _has_work(self, *nodes: ast.AST) -> bool:
        calls = (call for call in syntax.calls(*nodes) if not _is_draw(call))
        is_heavy = any(isinstance(node, symbols.HEAVY) for node in syntax.walk(*nodes))
        return is_heavy or any(symbols.could_be_slow(call, self._defined) for call in calls)

    def _add(self, node: ast.AST, *work: ast.AST, consumer: str = "") -> Site:
        has_work = self._has_work(*work)
        site = Site(node, has_work, consumer, self._outer, self._repeats, self._with_lines)
        self.sites.append(site)
        if has_work and self._outer:
            self._outer.inner.append(site)
        return site

    def _hook(self, method: str, at: ast.AST, *arguments: ast.expr) -> ast.expr:
        call = syntax.expression(f"{HOOK}.{method}({(number := len(self.sites) - 1)})", at)
        assert isinstance(call, ast.Call)
        call.args += map(self.visit, arguments)
        if self._announces:
            call.args[1] = syntax.expression(f"{HOOK}.before({number}) or X", at, X=call.args[1])
        return call

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (*syntax.DEFINITIONS, ast.GeneratorExp)):
            return node
        if isinstance(node, syntax.COMPREHENSIONS):
            return self._comprehension(node)
        return super().visit(node)

    def visit_For(self, node: ast.For) -> ast.For:
        site = self._add(node, *node.body)
        hooked, number = copy.copy(node), len(self.sites) - 1
        hooked.iter = self._hook("loop", node.iter, syntax.copied(node.iter))
        if any(map(_may_be_site, syntax.walk(*node.body))):
            before, self._outer, self._repeats = (self._outer, self._repeats), site, True
            hooked.body = [self.visit(part) for part in syntax.copied(node.body)]
            self._outer, self._repeats = before
        if node.orelse:
            form = f"if {HOOK}.reached_end({number}):\n BODY"
            hooked.orelse = syntax.template(form, node, BODY=[*map(self.visit, node.orelse)])
        return hooked

    def visit_While(self, node: ast.While) -> ast.AST:
        before, self._repeats = self._repeats, True
        self.generic_visit(node)
        self._repeats = before
        return node

    def visit_With(self, node: ast.With) -> ast.AST:
        before = self._with_lines
        if any(syntax.callee(item.context_expr) not in _HARMLESS for item in node.items):
            self._with_lines += (node.lineno,)
        self.generic_visit(node)
        self._with_lines = before
        return node

    def _comprehension(self, node: Any, *more: ast.expr, consumer: str = "") -> ast.expr:
        first, *others = node.generators
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._add(node, *results, *first.ifs, *others, consumer=consumer)
        return self._hook("comprehension", node, syntax.copied(first.iter), *more)

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        node.value = self._iterator(node.value, "") or self.visit(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name, first = syntax.callee(node), node.args[0] if node.args else None
        takes_all = name in _EXHAUSTING and not any(k.arg == "count" for k in node.keywords)
        if takes_all and first and (hooked := self._iterator(first, name)):
            node.func, node.keywords = self.visit(node.func), [*map(self.visit, node.keywords)]
            node.args = [hooked, *map(self.visit, node.args[1:])]
        elif isinstance(node.func, ast.Attribute) and first and _may_apply(node, first):
            self._add(syntax.copied(node), _call_of(first, []))
            node.func = self._hook("method", node, node.func.value)
        else:
            self.generic_visit(node)
        return node

    def _iterator(self, node: ast.expr, consumer: str) -> ast.expr | None:
        """Return the hook for a generator expression, `map` or `filter` that is read to its end."""
        match node:
            case ast.GeneratorExp():
                return self._comprehension(node, consumer=consumer)
            case ast.Call(ast.Name("map" | "filter" as name), [function, first, *others], []):
                is_plain = not any(isinstance(a, (ast.Starred, ast.Constant)) for a in node.args)
                if name not in self._defined and is_plain and (name == "map" or not others):
                    return self._mapped(name, function, [first, *others], node, consumer)
        return None

    def _mapped(
        self, name: str, function: ast.expr, inputs: list[ast.expr], at: ast.expr, consumer: str
    ) -> ast.expr:
        targets = [f"{OWN_PREFIX}item{number}" for number in range(len(inputs))]
        items, target = inputs[0], ", ".join(targets)
        if len(inputs) > 1:
            items = ast.copy_location(ast.Call(syntax.expression("zip", at), inputs, []), at)
        # Any function but a plain name is evaluated once, as `map` has it.
        more = [] if isinstance(function, ast.Name) else [function]
        called = syntax.expression(FUNCTION, function) if more else function
        form = "CALL for {} in ITEMS" if name == "map" else "{0} for {0} in ITEMS if CALL"
        call = ast.copy_location(_call_of(called, targets), at)
        node = syntax.expression(f"({form.format(target)})", at, CALL=call, ITEMS=items)
        return self._comprehension(node, *more, consumer=consumer)


def _call_of(function: ast.expr, names: list[str]) -> ast.expr:
    if isinstance(function, ast.Lambda) and not names:
        return function.body
    return syntax.expression(f"FUNCTION({', '.join(names)})", function, FUNCTION=function)


def _may_apply(call: ast.Call, first: ast.expr) -> bool:
    """Return whether this looks like a frame's `apply` or `map` with a function."""
    name, is_literal = syntax.callee(call), isinstance(first, (ast.Constant, ast.Dict, ast.List))
    return name in _APPLYING and not is_literal and (name != "map" or len(call.args) == 1)


def _may_be_site(node: ast.AST) -> bool:
    is_call = syntax.callee(node) in _APPLYING | {"filter"}
    return is_call or isinstance(node, (ast.For, *syntax.COMPREHENSIONS))


def _is_draw(call: ast.Call) -> bool:
    """Return whether the call draws random numbers, which are best left as the plain cell's."""
    steps = ast.unparse(call.func).split(".")
    return any(step.startswith("rand") or step in ("rng", "rs") for step in steps[:-1] or steps)
