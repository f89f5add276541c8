"""This module guesses from a function's name whether calling it changes a library's state."""

import enum
import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: These add something to a library, and the other setters may only change a value.
EXTENDS = _words("inject install monkeypatch patch register")
_SETS = EXTENDS | _words(
    "activate allow bind config configure deactivate disable enable init initialise initialize "
    "override set setup switch toggle use"
)
#: These are also the names of ordinary operations, such as `np.add` and `np.append`.
_ADDS = _words(
    "add append apply context create define extend insert option options push setdefault "
    "settings update"
)
_REMOVES = _words("clear delete deregister discard pop remove reset restore uninstall unregister")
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
    words |= {word.removeprefix("re") for word in words} & _SETS  # It may be `reconfigure`.
    if words & _SETS or (name.startswith("set") and not words & _ADDS):  # It may be `setlocale`.
        return Verb.SETS
    return Verb.ADDS if words & _ADDS else Verb.OTHER
