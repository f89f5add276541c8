"""From a pickler to a payload, with errors and warnings in the user's terms."""

from __future__ import annotations

import errno
import io
from typing import Any

from nbpar.errors import NbparError, TransferError, warn
from nbpar.system.descriptors import census

from .explain import explain
from .memory.views import Region
from .payload import INLINE, Keeper, Payload, wrap
from .pickler import Pickler, dump_plain


def payload_of(pickler: Pickler, keeper: Keeper | None, what: str) -> tuple[Payload, list[Region]]:
    assert isinstance(pickler.sink, io.BytesIO)
    stream = pickler.sink.getbuffer()
    payload, regions = _fitted(
        what, stream, pickler.views, pickler.buffers, pickler.handles, keeper
    )
    payload.keep = pickler.keep
    return payload, regions


def _fitted(what: str, *parts: Any) -> tuple[Payload, list[Region]]:
    try:
        return wrap(*parts)
    except OSError as error:
        remedy = census() if error.errno == errno.EMFILE else "Free some memory or disk space."
        raise TransferError(
            f"{what} could not be put in shared memory: {error.strerror}.\n  {remedy}"
        ) from None


def pack_plain(obj: object, what: str) -> Payload | None:
    if (stream := dump_plain(obj)) is None:
        return None
    if len(stream) <= INLINE:
        return Payload(bytes(stream), nbytes=len(stream))
    return _fitted(what, stream, [], [], [], None)[0]


def warn_of(pickler: Pickler, what: str, told: set[object]) -> None:
    for label, text in pickler.cautions:
        if (label, text) not in told:
            told.add((label, text))
            warn(f"An array or tensor in {f'`{label}`' if label else what} {text}.")


def dump(pickler: Pickler, obj: object, what: str, direction: str) -> None:
    try:
        pickler.dump(obj)
    except NbparError:
        raise
    except Exception as error:
        root = obj[0] if isinstance(obj, list) and len(obj) == 1 else obj
        roots = [(v.label, v.value) for v in reversed(pickler.open_variables) if v.label] or [
            (what, root)
        ]
        raise explain(error, pickler.last, roots, direction) from None
