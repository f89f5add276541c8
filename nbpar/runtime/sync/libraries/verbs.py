"""This module guesses from a function's name whether calling it changes a library's state."""

import enum
import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SETS = frozenset(
    [
        "activate",
        "allow",
        "config",
        "configure",
        "deactivate",
        "disable",
        "enable",
        "init",
        "initialise",
        "initialize",
        "inject",
        "install",
        "monkeypatch",
        "override",
        "patch",
        "register",
        "set",
        "setup",
        "switch",
        "toggle",
        "use",
    ]
)
#: These are also the names of ordinary operations, such as `np.add` and `np.append`.
_ADDS = frozenset(
    [
        "add",
        "append",
        "apply",
        "context",
        "create",
        "define",
        "extend",
        "insert",
        "option",
        "options",
        "push",
        "setdefault",
        "settings",
        "update",
    ]
)
_REMOVES = frozenset(
    [
        "clear",
        "delete",
        "deregister",
        "discard",
        "pop",
        "remove",
        "reset",
        "restore",
        "uninstall",
        "unregister",
    ]
)
#: nbpar gives each worker random streams and a number of threads of its own.
_PER_WORKER = frozenset({"seed", "seeds", "rng", "threads"})


class Verb(enum.Enum):
    """This is what a function's name says that it does."""

    SETS, ADDS, REMOVES, OTHER, PER_WORKER = range(5)

    @property
    def changes_state(self) -> bool:
        return self in (Verb.SETS, Verb.ADDS, Verb.REMOVES)


@functools.lru_cache(maxsize=4096)
def words_in(name: str) -> frozenset[str]:
    """Return the words of a name in snake case or camel case."""
    return frozenset(word.lower() for word in _WORD.findall(name))


def verb_of(name: str) -> Verb:
    words = words_in(name)
    if words & _PER_WORKER:
        return Verb.PER_WORKER
    if name.lstrip("_").lower().startswith(("get", "is_", "has_", "show", "print")):
        return Verb.OTHER
    if words & _REMOVES:
        return Verb.REMOVES
    if words & _SETS or (name.startswith("set") and not words & _ADDS):  # It may be `setlocale`.
        return Verb.SETS
    return Verb.ADDS if words & _ADDS else Verb.OTHER
