"""This module notices when warm workers no longer match the notebook's modules."""

import contextlib
import dis
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbpar.errors import warn
from nbpar.transfer.code.code_names import nested, users_file

#: A file's modification time and size, or None if it is gone.
Stamp = tuple[int, int] | None


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def users_stamps() -> dict[str, Stamp]:
    return {path: stamp(path) for m in list(sys.modules.values()) if (path := users_file(m))}


class ModuleWatch:
    """This notices a reloaded module, by the new ``__spec__`` that a reload gives it."""

    def __init__(self) -> None:
        #: By name, the file of each of the user's top-level modules.
        self.locations: dict[str, str] = {}
        self._modules: dict[str, Any] = {}
        self._order: list[Any] = []
        self._last: tuple[dict[str, Any], Any] = {}, None
        self._specs: dict[str, Any] = {}
        #: How many calls of `reloaded` have found a reloaded module.
        self.reloads = 0
        self._matching: set[tuple[str, Stamp]] = set()

    def _is_unchanged(self) -> bool:
        """Return whether `sys.modules` is as it was, without reading every module.

        A reload moves its module to the end. So it changes the order, or the last module's spec.
        """
        attributes, spec = self._last
        return [*sys.modules.values()] == self._order and attributes.get("__spec__") is spec

    def reloaded(self) -> tuple[bool, bool]:
        """Return one flag for the user's modules and one for libraries, true after a new reload."""
        if self._is_unchanged():
            return False, False
        modules = sys.modules.copy()
        attributes = {
            name: object.__getattribute__(module, "__dict__")
            for name, module in modules.items()
            if issubclass(type(module), ModuleType) and name != "__main__"
        }
        specs = {name: held.get("__spec__") for name, held in attributes.items()}
        changed = [n for n, spec in self._specs.items() if spec and specs.get(n) is not spec]
        users = [name for name in changed if users_file(self._modules[name])]
        library = any(specs.get(name) for name in changed if name not in users)
        self._modules, self._specs = modules, specs
        self._order, last = [*modules.values()], next(reversed(modules))
        self._last = attributes.get(last, {}), specs.get(last)
        self.locations = {n: f for n, m in modules.items() if "." not in n and (f := users_file(m))}
        self.reloads += bool(users) or library
        return bool(users), library

    def release_modules(self) -> None:
        """Let Python finalize a script's objects at its exit, before it empties their libraries."""
        self._modules, self._order, self._specs = {}, [], {}

    def warn_of_edits(self, names: Iterable[str]) -> None:
        """Warn of each of these modules whose file was edited after the notebook imported it."""
        for name in sorted(names):
            module = sys.modules.get(name)
            if not (path := users_file(module)) or (key := (path, stamp(path))) in self._matching:
                continue
            if _matches_source(module, path):
                self._matching.add(key)
            else:
                warn(
                    f"{os.path.basename(path)} was edited after the notebook imported it. Workers run "
                    f"the new code, and the notebook the old: use importlib.reload({name})."
                )


def _essence(code: CodeType) -> tuple[Any, ...]:
    """Return what a function does, leaving out line numbers and how it was compiled."""
    operators = ("BINARY", "INPLACE", "UNARY", "COMPARE")
    steps = [
        (i.opname, i.argrepr) for i in dis.get_instructions(code) if i.opname.startswith(operators)
    ]
    values = [i.argrepr for i in dis.get_instructions(code) if i.opname == "LOAD_SMALL_INT"]
    values += [repr(c) for c in code.co_consts if isinstance(c, (int, float, bytes))]
    values += [c for c in code.co_consts if isinstance(c, str) and "<locals>" not in c]
    return code.co_name, code.co_names, tuple(steps), tuple(values)


def _functions(holder: Any, module: str) -> Iterator[FunctionType]:
    for value in list(vars(holder).values()):
        is_own_class = isinstance(value, type) and value.__module__ == module
        if isinstance(value, FunctionType):
            yield value
        elif is_own_class and not isinstance(holder, type):
            yield from _functions(value, module)


def _matches_source(module: Any, path: str) -> bool:
    if type(getattr(module, "__loader__", None)) is not SourceFileLoader:
        return True  # An import hook may have rewritten the code.
    on_disk = set()
    with contextlib.suppress(OSError, SyntaxError, ValueError), open(path, "rb") as file:
        on_disk = set(map(_essence, nested(compile(file.read(), path, "exec", dont_inherit=True))))
    codes = (function.__code__ for function in _functions(module, module.__name__))
    parts = (part for code in codes if code.co_filename == path for part in nested(code))
    return all(_essence(part) in on_disk for part in parts)
