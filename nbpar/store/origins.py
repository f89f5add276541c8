"""This module says where code comes from: a library's public name, or the text of a user's file."""

import ast
import contextlib
import hashlib
import importlib.util
import itertools
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from nbpar.runtime.common.quiet import quietly
from nbpar.runtime.sync.libraries.paths import members
from nbpar.transfer.code.code_names import imports_in, is_users_file, is_users_module

_DEFINITIONS = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


def public_module(obj: Any, name: str) -> str | None:
    """Return the outermost module of a library that has ``obj`` as ``name``, or None if none has.

    That is `torch.nn` for `Linear`. It stays the same when a library moves its private modules.
    """
    home = getattr(obj, "__module__", None)
    if not isinstance(home, str):
        # A module takes its place in `sys.modules` when it has run, so before those that import it.
        loaded = ((n, m) for n, m in list(sys.modules.items()) if type(m) is ModuleType)
        holders = (n for n, module in loaded if members(module).get(name) is obj)
        home = next((n for n in holders if not is_users_module(n)), "__main__")
    if is_users_module(home):
        return None
    with quietly():
        for module in itertools.accumulate(home.split("."), "{}.{}".format):
            with contextlib.suppress(Exception):  # A lazy module may raise anything.
                held = sys.modules[module]
                for part in name.split("."):
                    held = getattr(held, part)
                if held is obj:
                    return module
    return None


def module_with(scope: dict[str, Any]) -> str | None:
    """Return the name of the imported module that has these globals. Those of `exec` have none."""
    name = str(scope.get("__name__"))
    return name if name in sys.modules and members(sys.modules[name]) is scope else None


def library_with(scope: dict[str, Any]) -> str | None:
    """Return the name of the library's module that has these globals, if it is a library's."""
    if name := module_with(scope):
        return None if is_users_module(name) else name
    # Some modules take another's name, or put another object in their place in `sys.modules`.
    name, file = str(scope.get("__name__")), scope.get("__file__")
    is_librarys = name != "__main__" and isinstance(file, str) and not is_users_file(file)
    return name if is_librarys else None


def _users_spec(module: str) -> ModuleSpec | None:
    """Find one of the user's modules, or a package with no ``__init__.py``, without importing it."""
    parent, _, name = module.rpartition(".")
    if not parent:
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(module)
            if spec and (not spec.origin or (spec.has_location and is_users_file(spec.origin))):
                return spec
    elif (outer := _users_spec(parent)) and outer.submodule_search_locations:
        # With its full name, a folder with no `__init__.py` would need its parent to be imported.
        return PathFinder.find_spec(name, list(outer.submodule_search_locations))
    return None


def file_digests(modules: Iterable[str]) -> dict[str, bytes]:
    """Return, by name, digests of the user's modules among these and of those that they import.

    They are read from the files, so it makes no difference whether this process has imported them.
    """
    found, waiting, seen = {}, list(modules), {"__main__"}
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        if not (spec := _users_spec(module)) or not str(spec.origin).endswith(".py"):
            continue
        package = module if spec.submodule_search_locations else module.rpartition(".")[0]
        # The import itself reports a file that cannot be read.
        with contextlib.suppress(OSError, SyntaxError, ValueError), quietly():
            tree = ast.parse(Path(str(spec.origin)).read_bytes())
            waiting += imports_in(compile(tree, module, "exec", dont_inherit=True), package)
            found[module] = hashlib.sha256(without_docstrings(tree).encode()).digest()
    return dict(sorted(found.items()))


def without_docstrings(tree: ast.Module) -> str:
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body.pop(0)
    return ast.unparse(tree)
