"""This module finds where nbpar's source uses another library's private names, or patches it.

It only reads the source, and so has two holes. A foreign name passes if the same file defines one
that is spelled the same. A patch passes if it reaches the library through a function's result, or
through a parameter whose name is not in `_LIBRARY_PARAMETERS`.
"""

import ast
import inspect
import pkgutil
import re
import sys

#: These names have an underscore, but are documented or are no attribute.
_PUBLIC = {
    *("_asdict", "_fields", "_make", "_replace", "_fields_"),
    *("_current_frames", "_exit", "_getframe", "_thread"),
    *("_css", "_esm", "_NUM_THREADS", "_on_"),
}
_PUBLIC_PREFIXES = ("_repr_", "_ipython", "_nbpar")
#: These are nbpar's own private names that one file defines and another uses.
_OWN = {"_failures", "_is_in", "_rows", "_start", "_table"}
_LIBRARY_PARAMETERS = {"module", "package", "torch", "np", "pd", "dask_worker", "dask_scheduler"}
#: Libraries offer these for their users to change, so a change is no patch.
_SETTINGS = re.compile(
    r"os\.environ|sys\.(argv|path|modules\['__main__'\])|linecache\.cache|torch\.backends"
)
_MUTATORS = {"append", "insert", "pop", "setdefault", "update"}


def private_parts(dotted):
    return {part for part in dotted.split(".") if re.match("_[A-Za-z]", part)}


class Source:
    """This is one parsed source file."""

    def __init__(self, text):
        self.nodes = list(ast.walk(ast.parse(text)))
        #: This maps each name that is imported from another library to its full name.
        self.imports = {}
        self._imported = set()
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                for alias in node.names:
                    self._add_import(getattr(node, "module", None), alias)

    def _add_import(self, module, alias):
        full = f"{module}.{alias.name}" if module else alias.name
        if (top := full.partition(".")[0]) != "nbpar":
            self._imported.add(full)
            if alias.asname or module:
                self.imports[alias.asname or alias.name] = full
            else:
                self.imports[top] = top

    def defined(self):
        """Return the names that the file gives to its definitions, variables and attributes."""
        names = set()
        for node in self.nodes:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif _is_on_self(node) and isinstance(node.ctx, ast.Store):
                names.add(node.attr)
        return names

    def private_names(self, inheritable):
        """Return the foreign private names. nbpar's classes define the ``inheritable`` ones."""
        used, on_self = set(), set()
        for node in self.nodes:
            if isinstance(node, ast.Attribute):
                (on_self if _is_on_self(node) else used).add(node.attr)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
                used.update(str(node.value).split("."))
        bodies = (node.body for node in self.nodes if isinstance(node, ast.ClassDef))
        methods = {getattr(member, "name", "") for body in bodies for member in body}
        inherited = (on_self | used | methods) & self._names_of_standard_bases()
        found = (
            (used - self.defined() - _OWN) | (on_self - inheritable) | inherited | self._imported
        )
        names = {part for dotted in found for part in private_parts(dotted)}
        return {name for name in names - _PUBLIC if not name.startswith(_PUBLIC_PREFIXES)}

    def _names_of_standard_bases(self):
        """Return the attributes of the standard classes that the file's classes derive from."""
        names = set()
        for base in (b for n in self.nodes if isinstance(n, ast.ClassDef) for b in n.bases):
            first, dot, rest = ast.unparse(base).partition("[")[0].partition(".")
            full = self.imports.get(first, "") + dot + rest
            if full.partition(".")[0] in sys.stdlib_module_names - {"typing"}:
                for kind in getattr(pkgutil.resolve_name(full), "__mro__", ()):
                    names.update(vars(kind))
                    if inspect.isfunction(init := vars(kind).get("__init__")):
                        names.update(init.__code__.co_names)
        return names

    def _assignments(self):
        for node in self.nodes:
            if isinstance(node, ast.Assign | ast.NamedExpr):
                target = node.target if isinstance(node, ast.NamedExpr) else node.targets[0]
                targets, values = (getattr(side, "elts", [side]) for side in (target, node.value))
                yield from zip(targets, values, strict=False)

    def patches(self):
        """Return the number of each line that changes something in another library."""
        libraries = set(self.imports) | _LIBRARY_PARAMETERS
        for target, value in self._assignments():  # A variable may stand for part of a library.
            if _root(value) in libraries and not _SETTINGS.search(ast.unparse(value)):
                libraries.add(ast.unparse(target))
        changed = [target for node in self.nodes if (target := _changed_by(node))]
        foreign = [target for target in changed if _root(target) in libraries]
        return sorted({t.lineno for t in foreign if not _SETTINGS.search(ast.unparse(t))})


def _is_on_self(node):
    if not isinstance(node, ast.Attribute):
        return False
    owner = node.value.func if isinstance(node.value, ast.Call) else node.value
    return getattr(owner, "id", None) in ("self", "cls", "super")


def _changed_by(node):
    """Return the expression whose attribute or entry this node changes, if it changes one."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node
    if isinstance(node, ast.Call):
        if ast.unparse(node.func) in ("setattr", "delattr"):
            return node.args[0]
        if isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            return node.func.value
    return None


def _root(node):
    """Return the variable at the start of a chain of attributes, entries and look-ups."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        return _root(node.value)
    if isinstance(node, ast.Call) and node.args:
        if (function := ast.unparse(node.func)) in ("vars", "getattr"):
            return _root(node.args[0])
        return "sys" if function == "sys.modules.get" else None
    return getattr(node, "id", None)
