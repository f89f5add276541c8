"""This module finds the function behind a call, and its lines if they can stand in for the call.

Only a plain function qualifies, whose one `return` is its last line. It may be the notebook's or a
module's, and a class method too. The lines of a module's function may read only those of its
globals that cannot change, because the kernel and each worker have a module of their own.
"""

import ast
import builtins
import functools
import inspect
import linecache
import textwrap
from collections import defaultdict
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbpar.notebook.loop.tracking.objects import is_simple
from nbpar.notebook.loop.tracking.values import is_plotter
from nbpar.runtime.sync.libraries.known import CARRIED_NAMES
from nbpar.runtime.sync.libraries.verbs import verb_of
from nbpar.transfer.code.code_names import nested
from nbpar.transfer.code.quoted_names import may_quote_own_names
from . import syntax

#: A function with one of these means something else when its variables are the notebook's.
_OWN_SCOPE = (*syntax.DEFINITIONS, ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Match)
_LOOKS_AT_SCOPE = syntax.words("locals globals vars dir eval exec query _getframe currentframe")
_CODE = type, ModuleType, FunctionType, BuiltinFunctionType
#: By the name of a context manager, the calls whose effect ends with its block.
_RESTORES: defaultdict[str, tuple[str, ...]] = defaultdict(
    tuple,
    catch_warnings=("simplefilter", "filterwarnings", "resetwarnings"),
    errstate=("seterr",),
    printoptions=("set_printoptions",),
)


class Inlinable(NamedTuple):
    """This is a function and its lines. A class method has its class in ``bound``."""

    function: FunctionType
    body: syntax.Block
    bound: tuple[type, ...]
    #: The globals and builtins that the lines read. It is None for a function of the notebook.
    from_module: dict[str, Any] | None


def find(called: ast.expr, namespace: dict[str, Any]) -> Inlinable | None:
    """Return what an expression such as ``draw`` or ``Display.from_model`` calls, if it qualifies."""
    function, bound = _value_of(called, namespace), tuple[type, ...]()
    if inspect.ismethod(function) and isinstance(owner := function.__self__, type):
        function, bound = function.__func__, (owner,)
    if type(function) is not FunctionType or function.__closure__:
        return None
    code = function.__code__
    try:
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except (OSError, SyntaxError, ValueError):
        return None
    if not isinstance(node, ast.FunctionDef) or node.args.vararg:
        return None
    if any(_needs_its_function(part, node) for part in syntax.walk(*node.body)):
        return None
    if may_quote_own_names(function) or _changes_a_setting(node.body, function.__globals__):
        return None
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    if not all(map(_is_fixed, defaults)):
        return None
    syntax.DeclarationRemover().generic_visit(node)
    if function.__globals__ is namespace:
        return Inlinable(function, node.body, bound, None)
    read = _fixed_globals(
        function, syntax.reads(*node.body) - {*code.co_varnames, *code.co_cellvars}
    )
    return None if read is None else Inlinable(function, node.body, bound, read)


def _value_of(node: ast.expr, namespace: dict[str, Any]) -> Any:
    """Look up a name, or an attribute of a module or a class, without running any of its code."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id)
    if isinstance(node, ast.Attribute):
        owner = _value_of(node.value, namespace)
        if issubclass(type(owner), (type, ModuleType)):
            found = inspect.getattr_static(owner, node.attr, None)
            is_method = type(found) in (classmethod, staticmethod)
            return getattr(owner, node.attr) if is_method else found
    return None


def _fixed_globals(function: FunctionType, names: set[str]) -> dict[str, Any] | None:
    """Return the values of the names in a function's module, or None if any could change."""
    file, scope = function.__code__.co_filename, vars(builtins) | function.__globals__
    codes, rebound = _read_file(file, "".join(linecache.getlines(file)))
    is_edited = function.__code__ not in codes  # Then its text is not what was imported.
    if is_edited or names & rebound or not names <= scope.keys():
        return None
    values = {name: scope[name] for name in names}
    return values if all(_is_fixed(value) for value in values.values()) else None


def _is_fixed(value: Any) -> bool:
    return is_simple((value,)) or issubclass(type(value), _CODE)


@functools.lru_cache(maxsize=8)
def _read_file(file: str, text: str) -> tuple[list[CodeType], set[str]]:
    """Return the code in a module's file, and the globals that its functions set."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return [], set()
    rebound = {name for node in ast.walk(tree) if type(node) is ast.Global for name in node.names}
    return list(nested(compile(tree, file, "exec", dont_inherit=True))), rebound


def _changes_a_setting(block: syntax.Block, scope: dict[str, Any]) -> bool:
    """Return whether a line such as ``np.set_printoptions(2)`` would be lost with a worker."""
    undone = {id(n) for w in syntax.walk(*block) if type(w) is ast.With for n in _undone_by(w)}
    for node in syntax.walk(*block):
        if type(node) is ast.Expr and type(node.value) is ast.Call and id(node) not in undone:
            root, _ = syntax.root_of(node.value.func) or ("", 0)
            name, owner = syntax.callee(node.value), scope.get(root)
            is_setting = name in CARRIED_NAMES or verb_of(name).changes_state
            if is_setting and isinstance(owner, ModuleType) and not is_plotter(owner):
                return True
    return False


def _undone_by(block: ast.With) -> list[ast.AST]:
    """Return the statements in a `with` block whose settings its managers put back."""
    undone = {name for item in block.items for name in _RESTORES[syntax.callee(item.context_expr)]}
    statements = (node for node in ast.walk(block) if type(node) is ast.Expr)
    return [node for node in statements if syntax.callee(node.value) in undone]


def _needs_its_function(part: ast.AST, definition: ast.FunctionDef) -> bool:
    """Return whether a part of a function would mean something else among the loop's own lines."""
    match part:
        case ast.Return():
            return part is not definition.body[-1]
        case ast.alias(name, None) if "." in name:
            return True
        case ast.Name(_, ast.Del()):
            return True
        case ast.ImportFrom(level=level):
            return level > 0
        case ast.Name(name) | ast.Attribute(_, name) if name[:2] == "__" != name[-2:]:
            return True  # Inside a class, Python puts the class's name before this one.
    return isinstance(part, _OWN_SCOPE) or syntax.callee(part) in _LOOKS_AT_SCOPE
