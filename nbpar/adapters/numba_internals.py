"""This adapter reaches the private parts of numba's compiled functions and classes."""

import sys
import weakref
from typing import Any

_constructors: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()


def compiled_function_parts(value: Any) -> tuple[Any, ...] | None:
    """Return the Python function and the options of a function that numba compiles."""
    if not str(type(value).__module__).startswith("numba."):
        return None
    value = getattr(getattr(value, "gufunc_builder", None), "nb_func", value)
    dispatcher = getattr(value, "_dispatcher", value)
    if not hasattr(dispatcher, "py_func"):
        return None
    return dispatcher.py_func, getattr(dispatcher, "targetoptions", None)


def is_dispatcher(kind: type) -> bool:
    return kind is getattr(sys.modules.get("numba.core.registry"), "CPUDispatcher", None)


def split_dispatcher(dispatcher: Any) -> tuple[dict[str, Any], Any]:
    """Return the arguments of `uncompiled`, and the signatures that a function is limited to."""
    states = dispatcher._reduce_states()
    return states | {"sigs": [], "can_compile": True}, states["sigs"]


def uncompiled(kind: Any, states: dict[str, Any]) -> Any:
    return kind._rebuild(**states)


def compile_for(dispatcher: Any, signatures: Any) -> None:
    """Compile a function as its decorator does, which lets it call itself before it has a name."""
    from numba.core import typeinfer

    if signatures and dispatcher._can_compile:
        with typeinfer.register_dispatcher(dispatcher):
            for signature in signatures:
                dispatcher.compile(signature)
        dispatcher.disable_compile()


def is_instance_type(kind: type) -> bool:
    """Return whether this is the class that numba made to hold the instances of a jitclass."""
    return "numba" in sys.modules and "_numba_type_" in vars(kind) and kind.__base__ is _box()


def _box() -> Any:
    return getattr(sys.modules.get("numba.experimental.jitclass._box"), "Box", None)


def class_of(instance: Any) -> Any:
    """Return the jitclass of an instance, whose own type is a different class."""
    return class_with_type(instance._numba_type_)


def class_with_type(instance_type: Any) -> Any:
    """Return the jitclass whose instances have this numba type."""
    known = sys.modules["numba.extending"].as_numba_type.lookup
    return next(kind for kind, made in known.items() if made is instance_type)


def type_of_instances(kind: Any) -> Any:
    return kind.class_type.instance_type


def fields_of(instance: Any) -> dict[str, Any]:
    return {name: getattr(instance, name) for name in instance._numba_type_.struct}


def instance_with(kind: Any, fields: dict[str, Any]) -> Any:
    """Return an instance of a jitclass with these fields, without running its ``__init__``."""
    import numba

    class_type = kind.class_type
    if kind not in _constructors:
        # numba calls whichever __init__ it finds when it compiles a call of the class.
        own = class_type.jit_methods["__init__"]
        class_type.jit_methods["__init__"] = numba.njit((class_type.instance_type,))(lambda _: None)
        try:
            _constructors[kind] = _compile_constructor(class_type)
        finally:
            class_type.jit_methods["__init__"] = own
    instance = _constructors[kind]()
    for name, value in fields.items():
        setattr(instance, name, value)
    return instance


def _compile_constructor(class_type: Any) -> Any:
    import numba
    from numba.experimental.jitclass.base import ctor_impl
    from numba.extending import intrinsic

    def allocate(_: Any) -> Any:
        return class_type.instance_type(), ctor_impl

    blank: Any = intrinsic(allocate)
    return numba.njit(class_type.instance_type())(lambda: blank())
