"""These are the two ways in which a split loop can turn out to be unsound while it runs."""

from dataclasses import astuple, dataclass
from typing import Any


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

    def __reduce__(self) -> Any:
        return CannotSplit, astuple(self)


@dataclass(eq=False)
class Conflict(Exception):
    """This is a problem that shows too late to go on serially. The loop is undone and refused."""

    problem: str
    remedy: str
    line: int = 0
