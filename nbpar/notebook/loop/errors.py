"""These are the ways in which a split loop can go wrong while it runs."""

from dataclasses import astuple, dataclass
from typing import Any

from nbpar.runtime.common.user_frames import text_of


@dataclass(eq=False)
class CannotSplit(Exception):
    """This is a reason why the iterations from here on cannot be split. None has taken effect."""

    problem: str
    remedy: str = ""
    #: The message cites this line, or else the first line that uses this variable.
    line: int = 0
    name: str = ""
    #: Without this, the loop may be sound, and so it is run in the kernel.
    refuse: bool = False
    #: The remaining fields help to split the loop in another way. The workers changed the objects
    #: of these names, among which the second kind collect results, and these lines draw.
    changed: frozenset[str] = frozenset()
    collecting: frozenset[str] = frozenset()
    drawing: frozenset[int] = frozenset()
    #: This is set if a worker's copies were not what the iterations before would have left.
    stale_copies: bool = False
    #: This is set if no other way of splitting is worth a try.
    is_final: bool = False

    @property
    def teaches(self) -> bool:
        return bool(self.changed or self.drawing)

    def __reduce__(self) -> Any:
        return CannotSplit, astuple(self)


def describe_failure(error: BaseException, line: int) -> str:
    """Return what the list of failures says of an iteration that is left out."""
    first_line = text_of(error).partition("\n")[0][:200]
    return f"{type(error).__name__}{f' on line {line}' if line else ''}: {first_line}"


@dataclass(eq=False)
class Conflict(Exception):
    """This is a problem that shows too late to go on serially. The loop is undone and refused."""

    problem: str
    remedy: str
    line: int = 0
