"""This module finds the imports that register something with another library.

After ``import hdf5plugin``, h5py can read more files, though no worker's code names the plugin.
Importing all of the notebook's modules in each worker would be slow. So nbpar reads the top level
of each imported module, and a worker imports it only along with a package that it changes.
"""

import contextlib
import dis
import functools
import sys
from collections import defaultdict
from collections.abc import Container, Iterator
from types import CodeType, ModuleType
from typing import Any

from nbpar.transfer.code.code_names import is_users_module
from . import known
from .paths import Access, Path, is_a, is_standard, members, module_of, package_of
from .reach import Reach
from .verbs import EXTENDS, Verb, words_in

#: A package with more modules than this is a library in its own right. Only its top is read.
_MOST_MODULES = 80
_STORES = {dis.opmap["STORE_ATTR"], dis.opmap["STORE_SUBSCR"]}


def find(imported: list[str], used: Container[str]) -> list[tuple[str, str]]:
    """Return those of the user's loaded imports that extend a package, each with that package."""
    by_package = defaultdict(list)
    for name in list(sys.modules):
        by_package[package_of(name)].append(name)
    pairs = []
    for name in imported:
        if is_standard(name) or known.is_left_alone(Path(name)):
            continue
        own = package_of(name)
        inside = [other for other in by_package[own] if other.startswith(f"{name}.")]
        modules = [name, *inside] if len(inside) <= _MOST_MODULES else [name]
        found = {package for module in modules for package in _packages_changed_by(module)} - {own}
        if name in used:  # Nearly every worker has these packages, and few need the module.
            found = {p for p in found if not is_standard(p) and p != "numpy"}
        elif name != own:  # It is there for its effect, which may be on its own package.
            found |= {own} & _packages_changed_by(name)
        pairs += [(name, package) for package in sorted(found)]
    return pairs


@functools.cache
def _packages_changed_by(name: str) -> frozenset[str]:
    found: set[str] = set()
    with contextlib.suppress(Exception):  # It is compiled, or its file is gone.
        scope = members(sys.modules[name])
        code: CodeType = scope["__spec__"].loader.get_code(name)
        has_setter = any(words_in(word) & EXTENDS for word in code.co_names)
        if has_setter or _STORES & set(code.co_code[::2]):
            for names, stores in set(_chains(code)):
                with contextlib.suppress(Exception):  # A name may have been deleted since.
                    found |= _packages_changed(name, names, stores=stores)
    found -= {"__main__"}
    return frozenset(
        p for p in found if not known.is_left_alone(Path(p)) and not is_users_module(p)
    )


def _chains(code: CodeType) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yield each ``a.b.c`` that names a setter or is assigned to, and which of these it is."""
    chain: tuple[str, ...] = ()
    previous: tuple[str, ...] = ()
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and chain:
            chain += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            if chain and words_in(chain[-1]) & EXTENDS:
                yield chain, False
            holder = chain if step.opname == "STORE_ATTR" else previous  # An item's key comes last.
            if step.opcode in _STORES and holder:
                yield holder, True
            if previous == ("setattr",) and chain:
                yield chain, True
            previous = chain
            chain = (step.argval,) if step.opname == "LOAD_NAME" else ()


def _packages_changed(module: str, names: tuple[str, ...], *, stores: bool) -> set[str]:
    """Return the packages that a module changes by calling ``a.b.c``, or by storing into it."""
    obj: Any = sys.modules[module]
    path, owner = Path(module), module
    for name in names:
        obj = members(obj)[name] if is_a(obj, ModuleType) else getattr(obj, name)
        path = path.then(Access.ATTRIBUTE, name)
        if known.is_left_alone(Path(""), obj):
            return set()
        if (home := module_of(obj)) not in ("None", "builtins", "collections"):
            owner = home  # A plain container belongs to whatever holds it.
    if known.is_left_alone(Path(owner)) or not (stores or callable(obj)):
        return set()
    if stores or package_of(owner) != package_of(module):
        return {package_of(owner)} if owner != module else set()
    reach = Reach(Verb.SETS, package_of(module))
    reach.call(obj, path)
    return reach.packages_changed - {package_of(module)}
