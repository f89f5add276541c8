"""This module keeps down the cost of an argument that every task has, such as a search's ``X``.

Each chunk of tasks is pickled by itself, so that a task cannot spoil the arguments of later ones.
An array in it only has to be compared with its segment, but a list of texts has to be pickled
again. The kernel can skip both if the argument has not changed since the last chunk. `inputs`
says when that is so.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from nbpar.runtime.common.state import STATE
from nbpar.transfer.objects.type_checks import ATOMS, is_instance
from nbpar.transfer.payload import Payload
from nbpar.transfer.reducers.process_objects import CarriedHandle
from nbpar.transfer.sender import Sender
from .runner import JoblibTask

#: From this length on, a list or a frame is worth a pickle of its own.
_LONG = 10_000


class _Pickled:
    """This is an argument that was pickled earlier. Each chunk unpickles a copy of its own."""

    def __init__(self, payload: Payload) -> None:
        self._payload = payload

    def __reduce__(self) -> Any:
        return _unpickle, (self._payload.wire(), list(map(CarriedHandle, self._payload.handles)))


def _unpickle(wire: tuple[Any, ...], handles: list[Any]) -> Any:
    assert STATE.run.globals
    return STATE.run.globals.receiver.unpack(Payload.from_wire(wire, handles))


def _is_long_and_plain(value: Any) -> bool:
    """Return whether a value is a long list, array of objects or frame, of only texts and numbers.

    Any other part might be another argument too, and the two would arrive as separate objects.
    """
    if type(value) in (list, tuple):
        return len(value) >= _LONG and _are_plain(value)
    if is_instance(value, "numpy", "ndarray"):
        return value.size >= _LONG and value.dtype == object and _are_plain(value.flat)
    if is_instance(value, "pandas", "DataFrame", "Series") and value.size >= _LONG:
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        return all(_are_plain(column) for column in columns if column.dtype == object)
    return False


def _are_plain(values: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, values))


class RepeatedArguments:
    """This pickles once the long, plain arguments that chunk after chunk has."""

    def __init__(self) -> None:
        #: By id, each argument of the last chunk's first task. It is held so that its id lasts.
        self._last: dict[int, Any] = {}
        #: By id, those of them that the chunk before had too, with a pickle if that is worth having.
        self._pickles: dict[int, _Pickled | None] = {}

    def replaced(self, tasks: Sequence[JoblibTask], sender: Sender) -> Sequence[JoblibTask]:
        """Return a chunk's tasks, with pickles in the place of such arguments."""
        _, args, kwargs = tasks[0]
        arguments = {id(value): value for value in (*args, *kwargs.values())}
        repeated, self._last = arguments.keys() & self._last.keys(), arguments
        pickles = self._pickles = {key: p for key, p in self._pickles.items() if key in repeated}
        for key in repeated - pickles.keys():
            is_worth_it = _is_long_and_plain(value := arguments[key])
            pickles[key] = _Pickled(sender.pack(value, "the item")) if is_worth_it else None
        if not any(pickles.values()):
            return tasks
        return [
            (
                function,
                tuple(pickles.get(id(value)) or value for value in args),
                {name: pickles.get(id(value)) or value for name, value in kwargs.items()},
            )
            for function, args, kwargs in tasks
        ]
