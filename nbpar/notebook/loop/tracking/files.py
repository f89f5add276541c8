"""This module notices a file through which iterations affect one another.

Each side notes what it opens, and the kernel compares the notes. This wraps `open`, because an
audit hook could not be removed and would slow every `id()` down.
"""

import builtins
import contextlib
import io
import os
import pathlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbpar.notebook.loop.errors import Conflict
from .snapshot import has_cache_word

#: These bits say how a file was opened.
READ, APPEND, WRITE = 1, 2, 4
#: This stands for the kernel where a worker's key would be.
_KERNEL = -1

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
    """This replaces `open`. A function would become a method of any class that holds it."""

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
    """Tell ``listener`` of each file that this thread is about to open."""
    # IPython gives a notebook an `open` of its own, which calls `io_open`.
    wrapped = getattr(namespace.get("open"), "__globals__", {})
    places = [(vars(builtins), "open"), (vars(io), "open"), (wrapped, "io_open")]
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 has this.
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


class FileRegister:
    """This is the kernel's record of who opened which file, starting with the files it ``held``."""

    def __init__(self, held: Iterable[Any]) -> None:
        self._uses: dict[str, dict[int, int]] = {}
        #: These give, by path, the last iteration to write it, and the kernel's first to open it.
        self._written: dict[str, int] = {}
        self._needed: dict[str, int] = {}
        self._conflict: Conflict | None = None
        #: Several workers appended to these files, and these were let pass as caches.
        self.out_of_order, self.caches = set[str](), set[str]()
        for file in (each for each in held if isinstance(each, io.IOBase)):
            with contextlib.suppress(ValueError):  # It is detached.
                if isinstance(name := getattr(file, "name", None), str) and not file.closed:
                    self.note(_key(name), _use_of(getattr(file, "mode", "r")), -1)

    def note(self, path: str, use: int, iteration: int, who: int = _KERNEL) -> None:
        """Note a use. Raise `Conflict` if it may be out of turn with that of another process."""
        uses = self._uses.setdefault(path, {})
        uses[who] = uses.get(who, 0) | use
        if use != READ:
            self._written[path] = max(iteration, self._written.get(path, -1))
        if who == _KERNEL:
            self._needed.setdefault(path, iteration)
        if len(uses) == 1 or path not in self._written:
            return
        # The kernel may read what one worker has finished with.
        finished = self._written[path] <= self._needed.get(path, -1)
        if finished and len(uses) == 2 and uses.get(_KERNEL) == READ:
            return
        is_device = os.path.exists(path) and not os.path.isfile(path)
        name = path.removeprefix(os.path.normcase(os.path.join(os.getcwd(), "")))
        if is_device:
            return
        if set(uses.values()) == {APPEND}:
            self.out_of_order.add(name)
            return
        if has_cache_word(name):
            self.caches.add(name)
            return
        self._conflict = Conflict(
            f"its iterations share the file `{name}`, and would not use it in turn",
            "That file stays as the loop left it. Give each iteration a file of its own, or pass "
            "the value as an argument and save it after the loop.",
        )
        self.check()

    def appended_by_kernel(self) -> set[str]:
        return {path for path, uses in self._uses.items() if uses.get(_KERNEL, 0) == APPEND}

    def close(self) -> None:
        """Forget all uses, in case an interrupt leaves `reporting_opens` on for later cells."""
        self._uses.clear()

    def check(self) -> None:
        """Raise the conflict if there was one, since the user's `except` may have swallowed it."""
        if self._conflict:
            raise self._conflict
