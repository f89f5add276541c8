"""This module answers questions about syntax trees, and builds new ones from templates."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from nbpar.notebook import name_usage

DEFINITIONS, COMPREHENSIONS = name_usage.DEFINITIONS, name_usage.COMPREHENSIONS
SCOPES = DEFINITIONS + COMPREHENSIONS
LOOPS = (ast.For, ast.While)
ANY_DEPTH = float("inf")

T = TypeVar("T")
Block = list[ast.stmt]
callee = name_usage.callee


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: In Python's own types, these methods change their object and nothing inside it.
MUTATING_METHODS = words(
    "append appendleft extend extendleft insert add update setdefault pop popleft popitem remove "
    "discard clear sort reverse rotate subtract move_to_end difference_update intersection_update "
    "write writelines writerow writerows flush put fill"
)
#: Those among them store their argument as it is.
STORING_METHODS = words("append appendleft add setdefault insert")
#: These functions change their first argument.
MUTATING_FUNCTIONS = words(
    "heappush heappop heappushpop heapreplace heapify insort setattr shuffle copyto next"
)
MUTATING_CALLS = MUTATING_METHODS | MUTATING_FUNCTIONS


def walk(*nodes: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes and all their descendants."""
    return (part for node in nodes for part in ast.walk(node))


def copied(tree: T) -> T:
    """Return a deep copy of a node or a list of nodes.

    `copy.deepcopy` would also follow the `parent` links that IPython's tracebacks leave on the
    operators, which all trees share, and so copy whole source files.
    """
    if isinstance(tree, ast.AST):
        fields = {name: copied(value) for name, value in ast.iter_fields(tree)}
        return ast.copy_location(type(tree)(**fields), tree)
    return cast(T, [*map(copied, tree)]) if isinstance(tree, list) else tree


def calls(*nodes: ast.AST) -> list[ast.Call]:
    return [part for part in walk(*nodes) if isinstance(part, ast.Call)]


def own_nodes(*nodes: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes and their descendants, without the insides of functions and classes."""
    stack = [*reversed(nodes)]
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, DEFINITIONS):
            stack += reversed([*ast.iter_child_nodes(node)])


def reads(*nodes: ast.AST) -> set[str]:
    """Return the globals that the nodes may read, at once or in a function that they define."""
    return {name for node in nodes for name in _reads(node)}


def _reads(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    if isinstance(node, SCOPES):
        return set(name_usage.globals_read(node))
    found = {name for child in ast.iter_child_nodes(node) for name in _reads(child)}
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.add(node.target.id)
    if isinstance(node, ast.Call) and callee(node) in ("eval", "query"):
        pattern = r"@(\w+)" if callee(node) == "query" else r"\b[^\W\d]\w*"
        for part in ast.walk(node):
            if isinstance(part, ast.Constant) and isinstance(part.value, str):
                found.update(re.findall(pattern, part.value))
    return found


def binds(*nodes: ast.AST) -> set[str]:
    """Return the globals that the nodes set or delete."""
    found: set[str] = set()
    for node in nodes:
        found.update(name_usage.names_bound(node))
        if isinstance(node, COMPREHENSIONS):
            found.update(n.target.id for n in own_nodes(node) if isinstance(n, ast.NamedExpr))
        elif not isinstance(node, DEFINITIONS):
            found |= binds(*ast.iter_child_nodes(node))
    return found


def jumps(*nodes: ast.AST) -> list[ast.stmt]:
    """Return the `break` and `continue` statements that leave the nodes."""
    found: list[ast.stmt] = []
    for node in nodes:
        if isinstance(node, (ast.Break, ast.Continue)):
            found.append(node)
        elif not isinstance(node, (*DEFINITIONS, ast.expr)):
            found += jumps(*node.orelse if isinstance(node, LOOPS) else ast.iter_child_nodes(node))
    return found


def can_break(*nodes: ast.AST) -> bool:
    return any(isinstance(jump, ast.Break) for jump in jumps(*nodes))


def root_of(node: ast.AST, depth: int = 0) -> tuple[str, int] | None:
    """Return the name that ``a.b[k].get(j)`` starts from, and the number of steps after it."""
    match node:
        case ast.Name(name):
            return name, depth
        case ast.Attribute(whole) | ast.Subscript(whole):
            return root_of(whole, depth + 1)
        case ast.Call(ast.Attribute(whole, "get" | "setdefault" | "values" | "items")):
            return root_of(whole, depth + 1)
    return None


class Write(NamedTuple):
    """This is a change, visible in the syntax, to the objects within ``depth`` steps of a name."""

    name: str
    depth: float
    node: ast.expr
    #: A call of any method whose value is dropped is suspected of a change at `ANY_DEPTH`.
    method: str = ""


def writes(*nodes: ast.AST) -> list[Write]:
    """Return the changes that the nodes visibly make to objects."""
    return [write for node in nodes for write in _writes(node)]


def _writes(node: ast.AST) -> list[Write]:
    found: list[Write] = []

    def add(target: ast.expr, extra: float = 0, method: str = "") -> None:
        if root := root_of(target):
            found.append(Write(root[0], root[1] + extra, target, method))

    if isinstance(node, DEFINITIONS):
        return found
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        add(node.value)
    elif isinstance(node, ast.AugAssign):
        add(node.target)
    elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        if isinstance(call.func, ast.Attribute) and call.func.attr not in MUTATING_CALLS:
            add(call.func.value, ANY_DEPTH, call.func.attr)
    elif isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in MUTATING_METHODS:
            add(node.func.value, 0, node.func.attr)
        elif node.args and callee(node) in MUTATING_FUNCTIONS:
            add(node.args[0])
        for keyword in node.keywords:
            if keyword.arg == "out":
                add(keyword.value)
            elif keyword.arg == "inplace" and isinstance(node.func, ast.Attribute):
                add(node.func.value)
    found += [write for child in ast.iter_child_nodes(node) for write in _writes(child)]
    if isinstance(node, COMPREHENSIONS):
        local = binds(*(part.target for part in node.generators))
        return [write for write in found if write.name not in local]
    return found


class StatementTransformer(ast.NodeTransformer):
    """This visits statements, and stays out of expressions, functions and classes."""

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, (*DEFINITIONS, ast.expr)) else super().visit(node)


class DeclarationRemover(StatementTransformer):
    """This drops annotations and `global`, which are errors once a function declares the names."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(plain, node)

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)


def with_name_for(places: Sequence[ast.AST], name: str, tree: T) -> T:
    """Put a variable in each of these places within the tree, and return the tree."""

    class Replace(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if any(node is place for place in places):
                return ast.copy_location(ast.Name(name, getattr(node, "ctx", ast.Load())), node)
            return self.generic_visit(node)

    return cast(T, Replace().visit(cast(ast.AST, tree)))


def template(text: str, at: ast.AST, **holes: ast.expr | Sequence[ast.stmt]) -> Block:
    """Parse statements, give them the position of ``at``, and replace the names in ``holes``."""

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
