"""This module builds an error's `.partial`, the dict of the results that had finished.

A dict takes about 80 bytes for each entry, which is often more than the results do, and the error
may be that memory is short. So a long `.partial` leaves the results in the lists that hold them.
"""

import bisect
import itertools
import reprlib
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

#: Up to this many results are put in an ordinary dict.
_SHORT = 50_000


def of_blocks(blocks: Mapping[int, Sequence[Any]]) -> dict[int, Any]:
    """Return the results by index. ``blocks`` has lists of them, each under its first index."""
    in_order = {start: blocks[start] for start in sorted(blocks) if blocks[start]}
    return dict(_pairs(in_order)) if _count(in_order) <= _SHORT else LongPartial(in_order)


def _pairs(blocks: Mapping[int, Sequence[Any]]) -> Iterator[tuple[int, Any]]:
    return itertools.chain.from_iterable(map(enumerate, blocks.values(), blocks))


def _count(blocks: Mapping[int, Sequence[Any]]) -> int:
    return sum(map(len, blocks.values()))


class _FilledPartial(dict[int, Any]):
    """A `LongPartial` becomes one of these when it is changed."""

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


#: Its methods take the place of the dict's own, which would read the dict's table directly.
_MappingMethods: Any = MutableMapping


class LongPartial(_MappingMethods, _FilledPartial):  # type: ignore[misc]
    """This is a dict that reads its entries from lists, until the first change makes it copy them."""

    def __init__(self, blocks: dict[int, Sequence[Any]]) -> None:
        # Compiled code, such as `json`, asks nothing of a dict whose own table is empty.
        _FilledPartial.update(self, itertools.islice(_pairs(blocks), 1))
        self._blocks, self._starts, self._length = blocks, list(blocks), _count(blocks)

    def __getitem__(self, key: Any) -> Any:
        index = hash(key)  # As in any dict, 3.0 and numpy's 3 find the entry of 3.
        start = self._starts[bisect.bisect(self._starts, index) - 1]
        if 0 <= index - start < len(block := self._blocks[start]) and key == index:
            return block[index - start]
        raise KeyError(key)

    def _ranges(self) -> list[range]:
        return [range(start, start + len(block)) for start, block in self._blocks.items()]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._ranges())

    def __reversed__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(map(reversed, reversed(self._ranges())))

    def __len__(self) -> int:
        return self._length

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        first = itertools.islice(_pairs(self._blocks), 3)
        shown = ", ".join(f"{index}: {reprlib.repr(value)}" for index, value in first)
        return f"{{{shown}, ... and {len(self) - 3:,} more}}"

    def copy(self) -> dict[int, Any]:
        return dict(_pairs(self._blocks))

    def _filled(self: Any) -> Any:
        _FilledPartial.update(self, _pairs(self._blocks))
        del self._blocks
        self.__class__ = _FilledPartial
        return self

    def __setitem__(self, key: int, value: Any) -> None:
        self._filled()[key] = value

    def __delitem__(self, key: int) -> None:
        del self._filled()[key]

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        return self._filled().__ior__(other)

    def popitem(self) -> Any:
        return self._filled().popitem()

    def clear(self) -> None:
        self._blocks = {}
        self._filled().clear()
