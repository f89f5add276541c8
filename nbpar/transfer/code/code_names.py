"""This module finds the names that code uses, and tells the user's modules from libraries."""

import contextlib
import dis
import functools
import importlib.util
import itertools
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from .distributions import is_installed

PACKAGE_FOLDER = os.path.abspath(sys.modules["nbpar"].__path__[0]) + os.sep

_READS = {"LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
#: These calls look up variables that are named inside a string.
_EVALUATORS = {"eval", "exec", "globals", "query"}


class Names(NamedTuple):
    """These are the names that a piece of code uses."""

    reads: tuple[str, ...]  # These are the globals that it reads.
    quoted: tuple[str, ...]  # These are the words in strings that it may evaluate.
    mentioned: frozenset[str]  # These are all of its names, with attributes and imports.


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    reads: dict[str, None] = {}
    mentioned: set[str] = set()
    strings: list[str] = []
    for part in nested(code):
        reads.update((i.argval, None) for i in dis.get_instructions(part) if i.opname in _READS)
        mentioned.update(part.co_names)
        strings += [constant for constant in part.co_consts if isinstance(constant, str)]
    if "getattr" in mentioned:
        mentioned.update(text for text in strings if text.isidentifier())
    quoted: list[str] = []
    if evaluators := mentioned & _EVALUATORS:
        pattern = r"@(\w+)" if evaluators == {"query"} else r"\b[^\W\d]\w*"
        quoted = [word for text in strings for word in re.findall(pattern, text)]
    return Names(tuple(reads), tuple(quoted), frozenset(mentioned))


def imports_in(code: CodeType, package: str | None) -> list[str]:
    """Return the full names of the modules that some code, which is in ``package``, may import."""
    found: list[str] = []
    for part in nested(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                found += _imported("." * level.argval + step.argval, names.argval or (), package)
    return found


def _imported(module: str, names: Iterable[str], package: str | None) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        module = importlib.util.resolve_name(module, package)
        yield from itertools.accumulate(module.split("."), "{}.{}".format)
        yield from (f"{module}.{name}" for name in names)


def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [site.getusersitepackages(), os.path.join(sys.base_prefix, "DLLs"), PACKAGE_FOLDER]
    return tuple(os.path.normcase(os.path.realpath(folder)) + os.sep for folder in folders)


# This is read at import, before nbpar has threads. Until Python 3.12, `sysconfig` gives errors or
# missing values to one thread while another, such as a worker's line tracker, first loads it.
_LIBRARY_FOLDERS = _library_folders()


@functools.cache
def is_users_file(path: str) -> bool:
    """Return whether a file lies outside Python, nbpar and the installed packages."""
    installed = "site-packages" in path or "dist-packages" in path
    if installed or path.startswith(("<frozen", "<string>")):
        return False
    in_python = os.path.normcase(os.path.realpath(path)).startswith(_LIBRARY_FOLDERS)
    return not in_python and not is_installed(path)


def users_file(module: object) -> str | None:
    """Return a module's source file, if the module is one of the user's own."""
    if not issubclass(type(module), ModuleType):
        return None
    # Using getattr would make a lazy module import itself.
    attributes = object.__getattribute__(module, "__dict__")
    path = attributes.get("__file__")
    if not isinstance(path, str) or attributes.get("__name__") == "__main__":
        return None
    return path if os.path.isabs(path) and is_users_file(path) else None


def is_users_module(name: object) -> bool:
    """Return whether the module of this name is the notebook or one of the user's own."""
    return name == "__main__" or bool(users_file(sys.modules.get(str(name))))


def is_users_class(kind: type | None) -> bool:
    return kind is not None and is_users_module(kind.__module__)


def name_in(namespace: dict[str, Any], value: object) -> str | None:
    """Return the first public name that a value has in a namespace."""
    return next((n for n, v in list(namespace.items()) if v is value and n[:1] != "_"), None)
