"""This module orders a pickle so that a definition's inputs arrive before it is made.

A class statement may read a function whose own code names that class. The variable for the class
then cannot be bound among the inputs, so it waits until the class has been made.
"""

from typing import Any

from nbpar.transfer.code.variables import Variable, nothing
from .base import BasePickler, Unsendable

#: A definition is met again whenever its inputs hold it. Only a true cycle does so this often.
_MOST_VISITS = 20


class EndOfInputs:
    """This is a marker that is pickled after a definition's inputs."""

    def __init__(self, definition: object) -> None:
        self.key = id(definition)


def begin(pickler: BasePickler, definition: object) -> tuple[EndOfInputs, list[Variable]]:
    """Return the marker to put after the inputs, and a list that the waiting variables join."""
    key = "visits", id(definition)
    pickler.notes[key] = visits = pickler.notes.get(key, 0) + 1
    if visits > _MOST_VISITS:
        raise Unsendable(
            "has to be made again from its source, which reads a value that needs it first",
            "Define it in a module that you import.",
        )
    return EndOfInputs(definition), pickler.unfinished.setdefault(id(definition), [])


def reduce_end(pickler: BasePickler, end: EndOfInputs) -> Any:
    pickler.unfinished.pop(end.key, None)
    return nothing, ()
