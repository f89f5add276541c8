"""These are the bases of the containers that decode an item each time that it is read."""

import operator
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex


def picklable_buffer(memory: memoryview, protocol: SupportsIndex) -> Any:
    """Wrap shared memory for a reduction. nbpar's pickler refers to it; any other copies it."""
    return pickle.PickleBuffer(memory) if int(protocol) >= 5 else bytes(memory)


class LazyList(Sequence[Any]):
    """This is a read-only sequence of decoded items. A slice is another one over the same data."""

    _READ_ONLY: str
    #: These are the numbers of the underlying items that this sequence has.
    _rows: range

    def _get(self, row: int) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        try:
            row = self._rows[index]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self):,} items") from None
        except TypeError:
            kind = type(index).__name__
            raise TypeError(f"indices must be integers or slices, not {kind}") from None
        if type(row) is int:
            return self._get(row)
        part = object.__new__(type(self))
        vars(part).update(vars(self), _rows=row)
        return part

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self._rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (LazyList, list, tuple)):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(self._READ_ONLY)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse


class LazyDict(Mapping[Any, Any]):
    """This mapping stands for a dict, and makes its keys and values anew on each access."""
