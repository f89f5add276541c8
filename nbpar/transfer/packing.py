"""These functions make payloads from picklers, with errors and warnings in the user's terms."""

import errno
import io

from nbpar.errors import NbparError, TransferError, warn
from nbpar.system.descriptors import describe_open
from .explain import explain
from .memory.views import Region
from .payload import INLINE, Payload, Placer, make_payload
from .pickler import Pickler, dump_plain
from .reducers import gpu_tensors


def payload_of(
    pickler: Pickler, placer: Placer | None, what: str, inline: float = INLINE
) -> tuple[Payload, list[Region]]:
    assert isinstance(pickler.sink, io.BytesIO)
    gpu_bytes = gpu_tensors.copy_to_host(pickler)
    parts = pickler.sink.getbuffer(), pickler.views, pickler.buffers, pickler.handles
    try:
        payload, regions = make_payload(*parts, placer, inline)
    except OSError as error:
        raise _no_room(what, error) from None
    payload.keep, payload.gpu_bytes = pickler.keep, gpu_bytes
    return payload, regions


def _no_room(what: str, error: OSError) -> TransferError:
    remedy = describe_open() if error.errno == errno.EMFILE else "Free some memory or disk space."
    return TransferError(f"{what} could not be put in shared memory: {error.strerror}.\n  {remedy}")


def pack_plain(obj: object, what: str) -> Payload | None:
    """Return the payload of plain data, or None if the object needs the full pickler."""
    return None if (stream := dump_plain(obj)) is None else payload_of_plain(stream, what)


def payload_of_plain(stream: memoryview, what: str) -> Payload:
    if len(stream) <= INLINE:
        return Payload(bytes(stream), nbytes=len(stream))
    try:
        return make_payload(stream, [], [], [], None)[0]
    except OSError as error:
        raise _no_room(what, error) from None


def warn_of(pickler: Pickler, what: str, warned: set[object]) -> None:
    for label, text in pickler.cautions:
        if (label, text) not in warned:
            warned.add((label, text))
            warn(f"An array or tensor in {f'`{label}`' if label else what} {text}.")


def dump_or_explain(pickler: Pickler, obj: object, what: str, direction: str) -> None:
    try:
        pickler.dump(obj)
    except NbparError:
        raise
    except Exception as error:
        root = obj[0] if isinstance(obj, list) and len(obj) == 1 else obj
        named = [(v.label, v.value) for v in reversed(pickler.open_variables) if v.label]
        raise explain(error, pickler.last, named or [(what, root)], direction) from None
