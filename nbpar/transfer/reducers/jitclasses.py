"""This reducer sends an instance of a numba ``jitclass``, whose fields live in compiled memory."""

from typing import Any

from nbpar.adapters import numba_internals
from .base import BasePickler, Reducer


def reducer_for(kind: type) -> Reducer | None:
    return _reduce_instance if numba_internals.is_instance_type(kind) else None


def _reduce_instance(_: BasePickler, instance: Any) -> Any:
    parts = numba_internals.class_of(instance), numba_internals.fields_of(instance)
    return numba_internals.instance_with, parts
