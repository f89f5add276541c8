"""`nbpar.share` holds data once, however many processes use it."""

import errno
import sys
from collections import deque
from collections.abc import Iterator, MappingView
from types import SimpleNamespace
from typing import Any

from nbpar.errors import TransferError, warn
from nbpar.runtime.common.user_frames import hidden_frames
from nbpar.transfer.code.code_names import name_in
from nbpar.transfer.costs import LONG
from nbpar.transfer.objects.lazy import LazyList
from nbpar.transfer.objects.type_checks import is_instance
from . import numeric, objects
from .dicts import SharedDict, pack_dict
from .lists import pack_list

_SHORTAGES = (errno.EMFILE, errno.ENOMEM, errno.ENOSPC, errno.EFBIG)


def share(obj: Any) -> Any:
    """Move data into shared memory for good, and return what to use in its place.

        data = nbpar.share(data)

    Sending it to workers then costs the same at any size. It is freed with its last reference.

    - An array, tensor, torch module or xarray object can be written to, and every process sees that.
      A module, or a tensor that is no view, is moved in place.
    - A list, tuple, dict or generator becomes a read-only sequence or mapping, whose items are copies.
    - A pandas, polars or pyarrow object, or a Hugging Face dataset, gives a new one of the same type.
    - For a dataset or any other object, you get the same object back. Its arrays, tensors and frames
      are shared in place, and so are its lists and dicts of 1,000 items or more. Shorter containers,
      modules and your own objects inside it are searched too.
    """
    with hidden_frames():
        label = name_in(vars(sys.modules["__main__"]), obj) or type(obj).__name__
        try:
            return _share(obj, label)
        except OSError as error:
            if error.errno not in _SHORTAGES or isinstance(obj, Iterator):
                raise  # It may be the generator's own.
            out_of_files = error.errno == errno.EMFILE
            remedy = "Close some files" if out_of_files else "Free some memory or disk"
            raise TransferError(
                f"`{label}` could not be put in shared memory: {error.strerror}.\n"
                f"  Nothing was changed. {remedy} and try again."
            ) from None


def _share(obj: Any, label: str) -> Any:
    if isinstance(obj, (LazyList, SharedDict, range)):
        return obj
    if numeric.is_numeric(obj):
        if reason := numeric.why_unshareable(obj):
            raise TransferError(f"`{label}` cannot be shared: {reason}.")
        if numeric.needs_no_move(obj):
            return obj
        return numeric.replacement(obj, *numeric.shared_copies([obj], [label]))
    if is_instance(obj, "polars", "LazyFrame"):
        remedy = "Share its .collect(), and call .lazy() on that in the workers."
        raise TypeError(f"A LazyFrame is a query, which cannot be shared. {remedy}")
    if type(obj) in objects.DICTS:
        return pack_dict(obj, label)
    is_stream = isinstance(obj, Iterator) and not hasattr(obj, "__getitem__")
    is_stream = is_stream and not objects.is_torch_dataset(obj)
    if type(obj) in (list, tuple, deque) or isinstance(obj, MappingView) or is_stream:
        return pack_list(obj, label)
    if isinstance(obj, tuple):  # A named tuple cannot change in place.
        holder = SimpleNamespace(value=obj)
        found, obj = objects.share_inside(holder, label), holder.value
    elif objects.has_attributes(obj):
        found = objects.share_inside(obj, label)
    else:
        remedy = "dict.fromkeys(it)" if isinstance(obj, (set, frozenset)) else "[it]"
        if isinstance(obj, (bytes, bytearray, memoryview)):
            remedy = "numpy.frombuffer(it, 'uint8')"
        raise TypeError(
            "nbpar.share takes an array, tensor, module, DataFrame, list, dict or generator, or an "
            f"object that holds them; got a {type(obj).__name__}. Try nbpar.share({remedy})."
        )
    if not found:
        warn(
            f"Nothing in `{label}` was shared: it has no arrays, CPU tensors or frames, and no "
            f"list or dict of {LONG:,} items or more."
        )
    return obj
