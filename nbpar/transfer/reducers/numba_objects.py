"""These reducers send numba's compiled functions, and the instances of its compiled classes."""

from typing import Any

from nbpar.adapters import numba_internals
from nbpar.transfer.objects.type_checks import loaded_classes
from .base import BasePickler, Reducer


def reducer_for(kind: type) -> Reducer | None:
    if numba_internals.is_dispatcher(kind):
        return _reduce_function
    if kind in loaded_classes("numba.core.types", "ClassInstanceType"):
        return _reduce_type
    return _reduce_instance if numba_internals.is_instance_type(kind) else None


def _reduce_function(_: BasePickler, function: Any) -> Any:
    """Reduce a function so that it is compiled last. numba's own way fails if it is recursive."""
    states, signatures = numba_internals.split_dispatcher(function)
    make, finish = numba_internals.uncompiled, numba_internals.compile_for
    return make, (type(function), states), signatures, None, None, finish


def _reduce_type(_: BasePickler, instance_type: Any) -> Any:
    return numba_internals.type_of_instances, (numba_internals.class_with_type(instance_type),)


def _reduce_instance(_: BasePickler, instance: Any) -> Any:
    parts = numba_internals.class_of(instance), numba_internals.fields_of(instance)
    return numba_internals.instance_with, parts
