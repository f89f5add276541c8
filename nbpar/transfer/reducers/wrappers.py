"""These reducers send what a library's decorator made of one of the notebook's functions.

A wrapper that can be pickled is copied like anything else. For one that cannot, the function inside
is copied, and the receiver applies the decorators to it again (see `recipes`). The call form,
``fast = compile(function)``, works in the same way, and so does a name for an ``Annotated`` type
that holds a library's constraints.
"""

import ast
import contextlib
import sys
import weakref
from types import FunctionType
from typing import Annotated, Any

from nbpar.adapters import torch_internals
from nbpar.errors import TransferError
from nbpar.transfer.code import class_ids, statements
from nbpar.transfer.code.code_names import is_users_module
from nbpar.transfer.code.statements import WRAPPED, Statement
from nbpar.transfer.objects.members import attributes_of, closure_of
from nbpar.transfer.objects.type_checks import loaded_classes
from . import definitions, recipes, unfinished
from .base import BasePickler, Reducer, Unsendable
from .recipes import Prepared, Recipe

_MOST_LAYERS = 20
_ANNOTATED = type(Annotated[int, None])
#: These are the wrappers that a trial has shown can be copied.
_copyable: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _is_librarys_callable(kind: type) -> bool:
    if not any("__call__" in vars(base) for base in kind.__mro__):
        return False
    package = str(kind.__module__).partition(".")[0]
    if package in ("nbpar", "builtins", "functools", "typing") or is_users_module(kind.__module__):
        return False
    return not issubclass(kind, loaded_classes("torch.nn", "Module"))


def is_compiled_function(kind: type) -> bool:
    """Return whether a library's type stands for a function, so that its state is a compiler's."""
    if not _is_librarys_callable(kind):
        return False
    compiler = kind.__module__.startswith("numba.")
    return compiler or hasattr(kind, "__get__") or kind in loaded_classes("torch", "ScriptFunction")


def rebuilt_or(usual: Reducer, kind: type) -> Reducer:
    """Return a reducer that rebuilds a type's wrappers if they cannot travel the ``usual`` way."""
    if kind is not _ANNOTATED and not _is_librarys_callable(kind):
        return usual

    def reduce(pickler: BasePickler, obj: Any) -> Any:
        if id(obj) in pickler.tokens:
            return pickler.token(obj)
        return reduce_wrapper(pickler, obj) or usual(pickler, obj)

    return reduce


def reduce_function(pickler: BasePickler, function: FunctionType) -> Any:
    """Return the reduction of a wrapper that is itself a function, or None to have it copied."""
    if compiled := torch_internals.compiled_function_parts(function):
        return by_call(pickler, function, torch_internals.compile_again, compiled)
    return reduce_wrapper(pickler, function) if may_need_recipe(function) else None


def may_need_recipe(value: Any) -> bool:
    """Return whether a value is a library's callable, or a function that is wrapped around one."""
    if type(value) is not FunctionType:
        return type(value) is _ANNOTATED or _is_librarys_callable(type(value))
    layers = _layers(value) if "__wrapped__" in vars(value) else []
    return not all(_is_notebooks(layer) or _is_standard(layer) for layer in layers)


def _is_notebooks(value: Any) -> bool:
    return type(value) is FunctionType and value.__globals__.get("__name__") == "__main__"


def _is_standard(value: Any) -> bool:
    module = value.__globals__.get("__name__") if type(value) is FunctionType else None
    return str(module or type(value).__module__).partition(".")[0] in sys.stdlib_module_names


def _layers(wrapper: Any) -> list[Any]:
    """Return a wrapper and what it wraps, outermost first."""
    layers = [wrapper]
    while len(layers) < _MOST_LAYERS:
        held = attributes_of(layer := layers[-1])
        inner = held.get("__wrapped__")
        if inner is None and type(layer) is not FunctionType:
            with contextlib.suppress(Exception):  # A proxy has it as a property.
                inner = object.__getattribute__(layer, "__wrapped__")
            if inner is None:
                inner = next(filter(_is_notebooks, held.values()), None)
        if inner is None:
            break
        layers.append(inner)
    return layers


def wrapped_by(wrapper: Any) -> FunctionType | None:
    """Return the notebook's function inside a wrapper, if the wrapper shows it."""
    inner = _layers(wrapper)[-1]
    return inner if inner is not wrapper and _is_notebooks(inner) else None


def reduce_wrapper(pickler: BasePickler, wrapper: Any) -> Any:
    if (recipe := recipe_of(pickler, wrapper)) is None:
        return None
    if token := pickler.token(wrapper):
        return token
    end, waiting = unfinished.begin(pickler, wrapper)
    prepared, variables = recipes.prepare(pickler, recipe)
    pickler.defined.append(wrapper)
    args = _id_of(wrapper), _run, (prepared, type(wrapper).__name__), end
    state = waiting, variables, recipe.steps.name, recipes.expected_outline(recipe, wrapper)
    return _make, args, state, None, None, _confirm


def recipe_of(pickler: BasePickler, wrapper: Any) -> Recipe | None:
    """Return the recipe of a wrapper that cannot be copied, or None for any other object."""
    if recipe := recipes.arrived(wrapper):
        return recipe
    if _copyable.get(id(wrapper)) is wrapper:
        return None
    inner = wrapped_by(wrapper)
    scope = inner.__globals__ if inner else vars(sys.modules["__main__"])
    statement = _statement_of(wrapper, inner, scope)
    if statement is None:
        return None
    if pickler.can_copy(wrapper) and not _pickles_as_its_name(wrapper):
        if not pickler.on_trial:  # Inside a trial, the answer was only assumed.
            with contextlib.suppress(TypeError):
                _copyable[id(wrapper)] = wrapper
        return None
    given = statement.local_values([closure_of(inner)] if inner else [])
    if inner and isinstance(statement.node, ast.FunctionDef | ast.AsyncFunctionDef):
        statement, given[WRAPPED] = statement.decorators_only, inner
    elif statement.name in statement.reads:
        if inner is None:
            raise Unsendable(
                "cannot be copied, and it replaced the function that it was made from",
                "Give the two different names.",
            )
        given[statement.name] = _layers(wrapper)[1]
    if isinstance(statement.node, ast.FunctionDef | ast.AsyncFunctionDef):
        # The decorator may compile the function at once, and then needs all of its globals.
        given |= {n: scope[n] for n in statement.all_names - {statement.name} if n in scope}
    postponed = recipes.has_postponed_annotations(scope, wrapper)
    return recipes.write(statement, scope, given, postponed=postponed)


def _pickles_as_its_name(wrapper: Any) -> bool:
    """Return whether a wrapper's pickle only tells the receiver to find it in ``__main__``."""
    with contextlib.suppress(Exception):
        args = wrapper.__reduce_ex__(5)[1]
        return any(type(arg) is str and arg.startswith("__main__") for arg in args)
    return False


def _statement_of(wrapper: Any, inner: Any, scope: dict[str, Any]) -> Statement | None:
    if type(wrapper) is _ANNOTATED:
        return statements.assigning(scope, wrapper, ast.Subscript)
    if inner and (found := statements.defining(scope, inner)) and found.node.decorator_list:
        # Inside a function the name is gone, so each layer has to be one decorator's.
        same_depth = len(_layers(wrapper)) == len(found.node.decorator_list) + 1
        if _bound_by(found, scope) is wrapper or (found.local_names and same_depth):
            return found
    for name in [name for name, value in list(scope.items()) if value is wrapper]:
        bindings = [s for s in statements.binding(scope, name) if not s.parents]
        if not inner and bindings and getattr(bindings[-1].node, "decorator_list", None):
            return bindings[-1]
    call = statements.assigning(scope, wrapper, ast.Call)
    return call if call and _only_wraps(call, wrapper, scope) else None


def _bound_by(statement: Statement, scope: dict[str, Any]) -> Any:
    """Return what a ``def`` at the top level or in a class has left under its name."""
    found: Any = scope
    for step in statement.qualname.split("."):
        found = vars(found) if isinstance(found, type) else found
        found = found.get(step) if hasattr(found, "keys") else None
    return found


def _only_wraps(statement: Statement, wrapper: Any, scope: dict[str, Any]) -> bool:
    """Return whether an assignment just passes a function to a library, and so is a definition."""
    call = statement.node.value
    if not call.args or any(_is_notebooks(scope.get(n)) for n in _called_names(call)):
        return False
    first = call.args[0]
    value = scope.get(first.id) if isinstance(first, ast.Name) else None
    return isinstance(first, ast.Lambda) or value is wrapper or _is_notebooks(_layers(value)[-1])


def _called_names(call: ast.Call) -> list[str]:
    calls = [node.func for node in ast.walk(call) if isinstance(node, ast.Call)]
    return [function.id for function in calls if isinstance(function, ast.Name)]


def by_call(pickler: BasePickler, wrapper: Any, make: Any, args: tuple[Any, ...]) -> Any:
    """Reduce a wrapper to a call that each receiver makes once, however often it is sent."""
    if token := pickler.token(wrapper):
        return token
    end, waiting = unfinished.begin(pickler, wrapper)
    pickler.defined.append(wrapper)
    return _make, (_id_of(wrapper), make, args, end), (waiting, (), "", {}), None, None, _confirm


def _id_of(wrapper: Any) -> str | None:
    try:
        return class_ids.id_of(wrapper)
    except TypeError:  # It has no hash, or no weak references.
        return None


def _make(name: str | None, make: Any, args: tuple[Any, ...], _end: None) -> Any:
    if name is None:
        return make(*args)
    if (known := class_ids.class_with_id(name)) is not None:
        definitions.mark_complete(known)
        return known
    return definitions.register(name, make(*args))


def _run(recipe: Prepared, type_name: str) -> Any:
    made = recipe.run()
    if type(made).__name__ != type_name:
        raise TransferError(
            f"`{recipe.steps.name}` cannot be copied, and running its definition again gave a "
            f"{type(made).__name__}, not a {type_name}.\n  Define it in a module that you import."
        )
    recipe.remember(made)
    return made


def _confirm(wrapper: Any, state: Any) -> None:
    if not definitions.is_complete(wrapper):
        recipes.confirm(wrapper, *state[2:])
