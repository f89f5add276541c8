"""Questions about a piece of the loop's syntax tree."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nbpar.notebook.name_usage import globals_read, names_bound

DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SCOPES = DEFERRED + COMPREHENSIONS
LOOPS = (ast.For, ast.While)
ANY_DEPTH = float("inf")

Block = list[ast.stmt]


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Methods that change their own object and nothing inside it, in the types that Python has.
MUTATORS = words(
    "append appendleft extend extendleft insert add update setdefault pop popleft popitem remove "
    "discard clear sort reverse rotate subtract move_to_end difference_update intersection_update "
    "write writelines writerow writerows flush put fill"
)
#: Those among them that store their argument as it is.
KEEPERS = words("append appendleft add setdefault insert")
#: Functions that change their first argument.
CHANGERS = words(
    "heappush heappop heappushpop heapreplace heapify insort setattr shuffle copyto next"
)
#: Calls that change none of their arguments, and that are not what a loop is split for.
LIGHT = words(
    "len min max abs sum round int float str bool repr format print display sorted list tuple set "
    "dict frozenset range enumerate zip reversed isinstance any all divmod get keys values items "
    "copy index count join item most_common Counter defaultdict open tqdm trange dump"
)
#: And those of `math`.
ELEMENTARY = words("sqrt exp log log2 log10 floor ceil isnan isinf isfinite isclose")


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run with this one, without the insides of functions and classes."""
    yield node
    if not isinstance(node, DEFERRED):
        for child in ast.iter_child_nodes(node):
            yield from own_nodes(child)


def reads(node: ast.AST) -> set[str]:
    """The notebook's names that the node may read, now or through a function that it makes."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    if isinstance(node, SCOPES):
        return set(globals_read(node))
    found = {name for child in ast.iter_child_nodes(node) for name in reads(child)}
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.add(node.target.id)
    if isinstance(node, ast.Call) and callee(node) in ("eval", "query"):
        pattern = r"@(\w+)" if callee(node) == "query" else r"\b[^\W\d]\w*"
        texts = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant))
        found.update(
            w for text in texts if isinstance(text, str) for w in re.findall(pattern, text)
        )
    return found


def binds(*nodes: ast.AST) -> set[str]:
    found: set[str] = set()
    for node in nodes:
        found.update(names_bound(node))
        if isinstance(node, COMPREHENSIONS):
            found.update(n.target.id for n in own_nodes(node) if isinstance(n, ast.NamedExpr))
        elif not isinstance(node, DEFERRED):
            found |= binds(*ast.iter_child_nodes(node))
    return found


def jumps(nodes: Iterable[ast.AST]) -> list[ast.stmt]:
    """The `break` and `continue` statements that leave these nodes."""
    found: list[ast.stmt] = []
    for node in nodes:
        if isinstance(node, (ast.Break, ast.Continue)):
            found.append(node)
        elif not isinstance(node, (*DEFERRED, ast.expr)):
            found += jumps(node.orelse if isinstance(node, LOOPS) else ast.iter_child_nodes(node))
    return found


def breaks(nodes: Iterable[ast.AST]) -> list[ast.stmt]:
    return [jump for jump in jumps(nodes) if isinstance(jump, ast.Break)]


def callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def chain(node: ast.AST) -> tuple[str, int] | None:
    """The name that ``a.b[k].get(j)`` starts from, and how many steps in it leads."""
    depth = 0
    while not isinstance(node, ast.Name):
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            node = node.value
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in ("get", "setdefault", "values", "items")
        ):
            node = node.func.value
        else:
            return None
        depth += 1
    return node.id, depth


class Write(NamedTuple):
    """A visible change to the objects within ``depth`` steps of a name."""

    name: str
    depth: float
    node: ast.expr
    #: For a call that is only suspected of a change, because its value is dropped.
    method: str = ""


def writes(node: ast.AST) -> list[Write]:
    found: list[Write] = []

    def add(target: ast.expr, extra: float = 0, method: str = "") -> None:
        if start := chain(target):
            found.append(Write(start[0], start[1] + extra, target, method))

    if isinstance(node, DEFERRED):
        return found
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        add(node.value)
    elif isinstance(node, ast.AugAssign):
        add(node.target)
    elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        if isinstance(call.func, ast.Attribute) and call.func.attr not in MUTATORS | CHANGERS:
            add(call.func.value, ANY_DEPTH, call.func.attr)
    elif isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
            add(node.func.value, 0, node.func.attr)
        elif node.args and callee(node) in CHANGERS:
            add(node.args[0])
        for keyword in node.keywords:
            if keyword.arg == "out":
                add(keyword.value)
            elif keyword.arg == "inplace" and isinstance(node.func, ast.Attribute):
                add(node.func.value)
    found += [write for child in ast.iter_child_nodes(node) for write in writes(child)]
    if isinstance(node, COMPREHENSIONS):
        local = binds(*(part.target for part in node.generators))
        return [write for write in found if write.name not in local]
    return found


def template(text: str, at: ast.AST, **holes: ast.expr | Sequence[ast.stmt]) -> Block:
    """Statements placed at ``at``, with a node or a block for each capitalised name in ``holes``."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> object:
            return holes.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> object:
            block = holes.get(getattr(node.value, "id", ""))
            if isinstance(block, Sequence):
                return list(block) or ast.copy_location(ast.Pass(), at)
            return self.generic_visit(node)

    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    Fill().visit(tree)
    return tree.body


def expression(text: str, at: ast.AST, **holes: ast.expr) -> ast.expr:
    (statement,) = template(text, at, **holes)
    assert isinstance(statement, ast.Expr)
    return statement.value
