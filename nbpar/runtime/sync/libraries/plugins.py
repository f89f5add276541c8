"""This module finds the imports that register something with another library.

After ``import hdf5plugin``, h5py can read more files, though no worker's code names the plugin.
Importing all of the notebook's modules in each worker would be slow. So nbpar reads the top level
of each imported module, and a worker imports it only along with a package that it changes.
"""

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from nbpar.transfer.code.code_names import is_users_module
from nbpar.transfer.objects.type_checks import is_code
from . import known
from .paths import Access, Path, is_a, is_standard, members, package_of
from .reach import Reach
from .verbs import Verb, verb_of

#: A package with more modules than this is a library in its own right. Only its top is read.
_MOST_MODULES = 80
_STORES = {dis.opmap["STORE_ATTR"], dis.opmap["STORE_SUBSCR"]}


def packages_needing(name: str, *, is_used: bool) -> set[str]:
    """Return the packages with which a worker should import the loaded module of this name."""
    if is_standard(name) or known.is_left_alone(Path(name)):
        return set()
    own = package_of(name)
    inside = [other for other in list(sys.modules) if other.startswith(f"{name}.")]
    modules = [name, *inside] if len(inside) <= _MOST_MODULES else [name]
    found = {package for module in modules for package in _packages_changed_by(module)} - {own}
    if is_used:
        return {package for package in found if not is_standard(package) and package != "numpy"}
    # An import that is never used is there for its effect, which may be on its own package.
    return found | ({own} & _packages_changed_by(name) if name != own else set())


@functools.cache
def _packages_changed_by(name: str) -> frozenset[str]:
    found: set[str] = set()
    with contextlib.suppress(Exception):  # It is compiled, or its file is gone.
        scope = members(sys.modules[name])
        code: CodeType = scope["__spec__"].loader.get_code(name)
        has_setter = any(verb_of(word) is Verb.SETS for word in code.co_names)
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
            if chain and verb_of(chain[-1]) is Verb.SETS:
                yield chain, False
            if step.opcode in _STORES and (
                holder := chain if step.opname == "STORE_ATTR" else previous
            ):
                yield holder, True
            if previous == ("setattr",) and chain:
                yield chain, True
            previous = chain
            chain = (step.argval,) if step.opname == "LOAD_NAME" else ()


def _packages_changed(module: str, names: tuple[str, ...], *, stores: bool) -> set[str]:
    obj: Any = sys.modules[module]
    path, owner = Path(module), module
    for name in names:
        obj, path = (
            members(obj)[name] if is_a(obj, ModuleType) else getattr(obj, name),
            path.then(Access.ATTRIBUTE, name),
        )
        home = (
            obj.__name__
            if is_a(obj, ModuleType)
            else (obj if is_code(obj) else type(obj)).__module__
        )
        if known.is_left_alone(Path(""), obj):
            return set()
        owner = owner if home in (None, "builtins", "collections") else str(home)
    if known.is_left_alone(Path(owner)) or not (stores or callable(obj)):
        return set()
    if stores or package_of(owner) != package_of(module):
        return {package_of(owner)} if owner != module else set()
    reach = Reach(Verb.SETS, package_of(module))
    reach.call(obj, path)
    return reach.packages_changed - {package_of(module)}
