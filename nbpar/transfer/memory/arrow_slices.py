"""This module keeps a small slice of an Arrow column from carrying the whole column with it.

A slice refers to the buffers of the array that it was cut from, and pickling sends buffers whole.
So a column that shows less than half of its buffers' bytes is copied first. That share is only
estimated, and a wrong estimate costs time or memory but never changes a value.
"""

import sys
from typing import Any

from . import shared_heap
from .views import SMALL

#: A string view has this many bytes. A string of up to `_INLINE` bytes lies inside its view.
_VIEW, _INLINE = 16, 12
_SAMPLED_VIEWS = 256
#: These are the types that hold the same values as the view types, in one run of bytes.
_WITHOUT_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}


def trimmed(chunks: list[Any], *, remote: bool = False) -> list[Any]:
    """Return a column's chunks, or copies of them if their buffers mostly hold other rows."""
    pa = sys.modules["pyarrow"]
    held = _bytes_held(chunks, remote)
    try:
        if held <= SMALL or held <= 2 * sum(map(_bytes_shown, chunks)):
            return chunks
        copies = [_with_own_strings(pa.concat_arrays([chunk])) for chunk in chunks]
    except pa.ArrowException:  # Arrow cannot measure or copy every type.
        return chunks
    # Arrow copies all the values of a dense union, however few are in the slice.
    return copies if _bytes_held(copies, remote) < held else chunks


def _bytes_held(chunks: list[Any], remote: bool) -> int:
    """Return the bytes to send for some arrays. The shared heap's cost nothing on this host."""
    sizes: dict[int, int] = {}
    for buffer in buffers_of(chunks):
        sizes[buffer.address] = max(buffer.size, sizes.get(buffer.address, 0))
    return sum(size for at, size in sizes.items() if remote or not shared_heap.holds(at))


def buffers_of(chunks: list[Any]) -> list[Any]:
    """Return the buffers of some arrays and of their children, apart from dictionaries."""
    return [buffer for chunk in chunks for buffer in chunk.buffers() if buffer is not None]


def _children(array: Any) -> list[Any]:
    """Return the parts of a list or struct array's children that its rows show."""
    pa, kind = sys.modules["pyarrow"], array.type
    if isinstance(array, pa.StructArray):
        return [array.field(at) for at in range(kind.num_fields)]
    if isinstance(array, pa.FixedSizeListArray):
        return [array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)]
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        start, end = (array.offsets[at].as_py() if len(array) else 0 for at in (0, -1))
        return [array.values.slice(start, end - start)]
    return []


def _bytes_shown(array: Any) -> int:
    pa = sys.modules["pyarrow"]
    if not len(array):
        return 0
    if isinstance(array, pa.ExtensionArray):
        return _bytes_shown(array.storage)
    if isinstance(array, pa.DictionaryArray):  # Its dictionary is part of any slice's value.
        return _bytes_shown(array.indices)
    if children := _children(array):
        offsets = 8 * len(array) if isinstance(array, pa.ListArray | pa.LargeListArray) else 0
        return offsets + len(array) // 8 + sum(map(_bytes_shown, children))
    if str(array.type) not in _WITHOUT_VIEWS:
        return int(array.nbytes)
    views = memoryview(array.buffers()[1])[_VIEW * array.offset :][: _VIEW * len(array)]
    # The step is odd so that the sample does not miss a pattern in every second row.
    lengths = views.cast("I")[:: _VIEW // 4 * (len(array) // _SAMPLED_VIEWS | 1)]
    return len(array) * (_VIEW + sum(n for n in lengths if n > _INLINE) // len(lengths))


def _with_own_strings(array: Any) -> Any:
    """Copy the strings that a fresh array's views show. Copying views leaves those in place."""
    pa, kind = sys.modules["pyarrow"], array.type
    if isinstance(array, pa.ExtensionArray):
        return kind.wrap_array(_with_own_strings(array.storage))
    if children := list(map(_with_own_strings, _children(array))):
        own = array.buffers()[: kind.num_buffers]
        return pa.Array.from_buffers(kind, len(array), own, children=children)
    if not (plain := _WITHOUT_VIEWS.get(str(kind))):
        return array
    copy = array.cast(plain).cast(kind)
    # If every string lies in its view, pyarrow 18 adds a null buffer, and crashes on exporting it.
    *buffers, last = copy.buffers()
    return pa.Array.from_buffers(kind, len(copy), buffers) if last is None else copy
