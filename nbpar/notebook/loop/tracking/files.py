"""Notices a file through which iterations affect one another.

Each side notes what it opens, and the notebook compares the notes. This wraps `open`, because an
audit hook could not be removed and would slow every `id()` down.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import pathlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbpar.notebook.loop.iteration_log import Conflict

from .snapshot import CACHE_NAME

#: How a file was opened, as bits.
READ, APPEND, WRITE = 1, 2, 4
#: Stands where a worker's key would.
_NOTEBOOK = -1

_listeners: dict[int, Callable[[str, int], None]] = {}
_open = io.open


def _key(file: Any) -> str:
    return os.path.normcase(os.path.abspath(os.fsdecode(file)))


def _use_of(mode: object) -> int:
    letters = mode if isinstance(mode, str) else "r"
    if "w" in letters or "x" in letters or "+" in letters:
        return WRITE
    return APPEND if "a" in letters else READ


class _Opener:
    """Not a function, since a class that holds `open` must not gain a method."""

    __name__ = __qualname__ = "open"

    def __call__(self, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        listener = _listeners.get(threading.get_ident())
        # With an opener, as `tempfile` has, the name need not be the file's.
        if listener and isinstance(file, (str, bytes, os.PathLike)) and not kwargs.get("opener"):
            listener(_key(file), _use_of(mode))
        return _open(file, mode, *args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (builtins, "open")


@contextlib.contextmanager
def reporting_opens(
    namespace: dict[str, Any], listener: Callable[[str, int], None]
) -> Iterator[None]:
    """Tells ``listener`` of each file that this thread is about to open."""
    # IPython gives a notebook an `open` of its own, which calls `io_open`.
    wrapped = getattr(namespace.get("open"), "__globals__", {})
    places = [(vars(builtins), "open"), (vars(io), "open"), (wrapped, "io_open")]
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10
        vars(accessor).setdefault("open", _open)
        places.append((vars(accessor), "open"))
    places = [(scope, name) for scope, name in places if scope.get(name) is _open]
    thread, opener = threading.get_ident(), _Opener()
    try:
        _listeners[thread] = listener
        for scope, name in places:
            scope[name] = opener
        yield
    finally:
        _listeners.pop(thread, None)
        for scope, name in places:
            scope[name] = _open


def _brief(path: str) -> str:
    return path.removeprefix(os.path.normcase(os.path.join(os.getcwd(), "")))


class FileRegister:
    """In the notebook: who has opened which file. One process keeps its own uses in order."""

    def __init__(self, held: Iterable[Any]) -> None:
        """``held`` are the objects that the notebook's part uses. Some may be open files."""
        self._uses: dict[str, dict[int, int]] = {}
        #: By path, the last iteration to write the file, and the notebook's first to open it.
        self._written: dict[str, int] = {}
        self._needed: dict[str, int] = {}
        self._conflict: Conflict | None = None
        #: The files that several workers appended to.
        self.out_of_order: set[str] = set()
        for file in (each for each in held if isinstance(each, io.IOBase)):
            with contextlib.suppress(ValueError):  # It is detached.
                if isinstance(name := getattr(file, "name", None), str) and not file.closed:
                    self.note(_key(name), _use_of(getattr(file, "mode", "r")), -1)

    def note(self, path: str, use: int, iteration: int, who: int = _NOTEBOOK) -> None:
        """Raises `Conflict` if this use and another's may have been out of turn."""
        uses = self._uses.setdefault(path, {})
        uses[who] = uses.get(who, 0) | use
        if use != READ:
            self._written[path] = max(iteration, self._written.get(path, -1))
        if who == _NOTEBOOK:
            self._needed.setdefault(path, iteration)
        if len(uses) == 1 or path not in self._written:
            return
        # The notebook may read what one worker has finished with.
        finished = self._written[path] <= self._needed.get(path, -1)
        if finished and len(uses) == 2 and uses.get(_NOTEBOOK) == READ:
            return
        is_device = os.path.exists(path) and not os.path.isfile(path)
        if is_device or CACHE_NAME.search(name := _brief(path)):
            return
        if set(uses.values()) == {APPEND}:
            self.out_of_order.add(name)
            return
        self._conflict = Conflict(
            f"its iterations share the file `{name}`, and would not use it in turn",
            "That file stays as the loop left it. Give each iteration a file of its own, or pass "
            "the value as an argument and save it after the loop.",
        )
        self.check()

    def close(self) -> None:
        """An interrupt can delay the end of `noting`, and later cells must not be refused."""
        self._uses.clear()

    def check(self) -> None:
        """The user's `except` may have swallowed the conflict."""
        if self._conflict:
            raise self._conflict
