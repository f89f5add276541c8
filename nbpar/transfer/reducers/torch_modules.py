"""These reducers send the torch modules and functions that torch itself refuses to pickle.

Modules hold weights that change, so unlike other definitions they are sent anew in each message.
"""

import io
import sys
from typing import Any

from nbpar.adapters import torch_internals
from nbpar.transfer.objects.type_checks import loaded_classes
from . import wrappers
from .base import BasePickler, Discard, Reducer, Unsendable


def reducer_for(kind: type) -> Reducer | None:
    if "torch" not in sys.modules:
        return None
    if kind is _LoadedFunction:
        return _reduce_loaded_function
    if issubclass(kind, loaded_classes("torch", "ScriptFunction")):
        return _reduce_script_function
    if issubclass(kind, loaded_classes("torch.jit", "ScriptModule")):
        return _reduce_script_module
    if torch_internals.is_compiled_module(kind):
        return _reduce_compiled
    return _reduce_parametrized if torch_internals.is_parametrized(kind) else None


def is_compiled(kind: type) -> bool:
    """Return whether a type is a compiled or scripted module, whose attributes are a compiler's."""
    return reducer_for(kind) in (_reduce_script_module, _reduce_compiled)


def contents(obj: Any) -> Any:
    """Return the code and data that decide what one of these objects computes, or else None."""
    reducer = reducer_for(type(obj))
    if reducer is _reduce_script_function:
        return _script_code(obj)
    if reducer is _reduce_script_module:
        modules = [module for module in obj.modules() if hasattr(module, "forward")]
        tensors = dict(obj.named_parameters()), dict(obj.named_buffers())
        return [(_script_code(m), getattr(m, "training", None)) for m in modules], tensors
    if reducer is _reduce_compiled:
        return torch_internals.compiled_module_parts(obj)[-1]
    if reducer is _reduce_parametrized:
        return type(obj).__bases__, vars(obj)
    return None


def _script_code(obj: Any) -> Any:
    try:
        return torch_internals.script_code(obj)
    except (AttributeError, RuntimeError):  # A container of modules has no code of its own.
        return None


def _saved(obj: Any) -> bytes:
    """Return TorchScript's own archive, which holds the constants as they were when compiled."""
    sys.modules["torch"].jit.save(obj, archive := io.BytesIO())
    return archive.getvalue()


def _load(archive: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(archive))


def _unsaveable(error: Exception) -> Unsendable:
    detail = " ".join(str(error).split()).partition(". ")[0]
    return Unsendable(
        f"is TorchScript that torch.jit.save refuses ({detail})",
        "Script it in each worker: scripted = nbpar.per_worker(lambda: torch.jit.script(...))",
    )


def _reduce_script_function(pickler: BasePickler, function: Any) -> Any:
    if token := pickler.token(function):
        return token
    try:
        archive = _saved(function)
    except RuntimeError as error:  # It calls back into Python.
        if rebuilt := wrappers.reduce_wrapper(pickler, function):
            return rebuilt
        raise _unsaveable(error) from None
    arguments = function.schema.arguments
    defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
    names = [argument.name for argument in arguments]
    return wrappers.by_call(
        pickler, function, _LoadedFunction, (archive, function.name, names, defaults)
    )


class _LoadedFunction:
    """This stands for a script function, which torch loads as a module without default values."""

    def __init__(
        self, archive: bytes, name: str, names: list[str], defaults: dict[str, Any]
    ) -> None:
        self._archive, self.name, self._names, self._defaults = archive, name, names, defaults
        self._forward = _load(archive).forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        left = {n: self._defaults[n] for n in self._names[len(args) :] if n in self._defaults}
        return self._forward(*args, **left | kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_forward"), name)


def _reduce_loaded_function(pickler: BasePickler, function: _LoadedFunction) -> Any:
    args = function._archive, function.name, function._names, function._defaults
    return wrappers.by_call(pickler, function, _LoadedFunction, args)


def _reduce_script_module(pickler: BasePickler, module: Any) -> Any:
    if id(module) in pickler.tokens:
        return pickler.token(module)
    if isinstance(pickler.sink, Discard):
        # The pickle is only measured or compared, and no two archives have the same bytes.
        return tuple, (contents(module),)
    try:
        archive = _saved(module)
    except RuntimeError as error:
        raise _unsaveable(error) from None
    return _load_module, (archive, dict(module.named_parameters()), dict(module.named_buffers()))


def _load_module(archive: bytes, parameters: dict[str, Any], buffers: dict[str, Any]) -> Any:
    """Load a module, and give it the tensors that it shares with an optimizer or another module."""
    module = _load(archive)
    shared = dict(module.named_parameters()) | dict(module.named_buffers())
    sent = {id(shared[name]): value for name, value in (parameters | buffers).items()}
    for part in module.modules():
        for name, own in [
            *part.named_parameters(recurse=False),
            *part.named_buffers(recurse=False),
        ]:
            setattr(part, name, sent.get(id(own), own))
    return module


def _reduce_compiled(_: BasePickler, module: Any) -> Any:
    hooks = torch_internals.hooks_of(module)
    parts = torch_internals.compiled_module_parts(module)
    return torch_internals.compile_again, parts, hooks, None, None, torch_internals.add_hooks


def _reduce_parametrized(_: BasePickler, module: Any) -> Any:
    """Reduce a module as one of its original class. Its own class exists for it alone."""
    base: Any = type(module).__bases__[0]
    state = base.__getstate__(module) if hasattr(base, "__getstate__") else vars(module)
    return object.__new__, (base,), state, None, None, torch_internals.parametrize_again
