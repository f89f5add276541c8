"""With these functions a worker asks the kernel for something that it turns out to need.

`supplier.Supplier` answers. Any thread may ask, at any time during a run.
"""

from types import FunctionType
from typing import Any

from nbpar.errors import TransferError
from nbpar.runtime.common.protocol import Message, Need
from nbpar.runtime.common.state import STATE
from nbpar.transfer.payload import Payload, Unpacker
from nbpar.transfer.receiver import Receiver, note_sources


def ask(need: Need, *arguments: Any) -> Message | None:
    """Return the kernel's answer, or None if it has none or cannot be reached."""
    answer = STATE.ask_kernel((need, *arguments))
    return answer if answer and (answer.payloads or answer.body is not None) else None


def fetch(need: Need, *arguments: Any) -> tuple[Any, bool]:
    """Return an object of the kernel's, and whether it depends on the notebook as it is now."""
    if (answer := ask(need, *arguments)) is None:
        raise LookupError("the notebook does not have it")
    if not answer.payloads:
        raise TransferError(answer.body)
    assert STATE.run.globals
    return open_supplied(answer.payloads[0], STATE.run.globals.receiver)


def open_supplied(payload: Payload, receiver: Receiver) -> tuple[Any, bool]:
    """Open a payload that is complete in itself, and store the globals that come with it.

    It is not one of the run's definitions. Those are numbered in the order in which they are opened,
    and a worker may ask for something while it is halfway through one.
    """
    unpacker, bound = Unpacker(payload, receiver), len(receiver.bound)
    updates, receiver.updates_classes = receiver.updates_classes, False
    try:
        obj, (defined, generators, sources, *_) = unpacker.load()
    finally:
        receiver.updates_classes = updates
    receiver.mapped += unpacker.mapped()
    receiver.generators += generators
    note_sources(sources)
    return obj, len(receiver.bound) > bound or any(map(_may_go_stale, defined))


def _may_go_stale(definition: Any) -> bool:
    """Return False for a library's function, and for a cell's function that holds no values."""
    if type(definition) is not FunctionType:
        return True
    holds = definition.__closure__ or definition.__defaults__ or definition.__kwdefaults__
    return definition.__globals__.get("__name__") == "__main__" and bool(holds or vars(definition))
