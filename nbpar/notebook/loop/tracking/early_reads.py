"""A worker may read an element of carried state early, and the kernel then confirms the read."""

from typing import Any, NamedTuple

from . import objects
from .digests import value_digest
from .object_state import is_table

#: This stands in the place of an indexer when the read is ``key in name``.
MEMBERSHIP = "in"


def element(namespace: dict[str, Any], name: str, indexer: str, key: Any) -> Any:
    whole = namespace[name]
    if indexer == MEMBERSHIP:
        return key in whole
    if isinstance(whole, dict) and key not in whole:
        raise KeyError(key)  # A defaultdict would add it.
    return (getattr(whole, indexer) if indexer else whole)[key]


def can_go_stale(value: Any) -> bool:
    """Return whether a later write to the container could show in a value taken from it."""
    parts = objects.walk([value], stop=objects.is_sealed)
    return any(objects.is_data(part) and not is_table(part) for part in parts)


class EarlyRead(NamedTuple):
    """This is a worker's read of ``name[key]`` or ``name.indexer[key]``, and what it found."""

    name: str
    indexer: str
    key: Any
    digest: bytes

    def is_current(self, namespace: dict[str, Any]) -> bool:
        try:
            return value_digest(element(namespace, *self[:3])) == self.digest
        except Exception:
            return False
