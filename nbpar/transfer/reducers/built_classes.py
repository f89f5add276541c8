"""These reducers send the classes that a library's metaclass or base class helped to build.

`definitions` copies a class by making an empty one and setting its attributes. That loses the
fields that a metaclass keeps in C, and fails if the library added something that cannot be
pickled. Such a class is made again from its statement (see `recipes`).

Any other class is copied. But the library's hooks would then see an empty class, and register it
with no fields or under no name. So if the statement only declares fields, and thus does nothing
else when it runs, it supplies the class that the attributes are copied into. The remaining hole is
a statement that also calls other code: its hooks still see an empty class.
"""

import contextlib
import functools
from types import FunctionType
from typing import Any, NamedTuple

from nbpar.adapters import cloudpickle_internals, ctypes_internals
from nbpar.errors import TransferError
from nbpar.transfer.code import sources
from nbpar.transfer.code.code_names import nested
from nbpar.transfer.objects.type_checks import ATOMS, HEAP_TYPE, is_code
from . import class_plans, definitions, made_classes, recipes, unfinished
from .base import BasePickler, Unsendable
from .definitions import Hook
from .recipes import Prepared, Recipe

_MISSING = object()
#: A library may refuse to register one class twice, so a worker keeps these for later runs.
_made_earlier: dict[str, type] = {}


def refine(pickler: BasePickler, kind: type, copy: Any) -> Any:
    """Return the reduction for a class, given the one that would copy it."""
    if copy[0] is not definitions.make_class:
        return copy
    name = copy[1][0]
    if not kind.__flags__ & HEAP_TYPE:
        return made_classes.by_any_name(kind)
    if made_classes.has_own_reducer(kind):
        return made_classes.by_own_reducer(kind, name)
    if outer := _rebuilt_outer_class(pickler, kind):
        return made_classes.make_by_call, (name, getattr, (outer, kind.__name__))
    if not class_plans.is_built(kind):
        return copy
    if recipe := recipes.arrived(kind):
        return _by_recipe(pickler, kind, name, recipe)
    if call := ctypes_internals.call_that_makes(kind):
        return made_classes.make_by_call, (name, *call)
    plan = class_plans.plan_for(pickler, kind)
    if plan.must_rebuild:
        return _by_recipe(pickler, kind, name, class_plans.recipe_for(kind, plan))
    return _by_copy(pickler, kind, plan, copy)


def recipe_of(pickler: BasePickler, kind: type) -> Recipe | None:
    """Return the recipe of a class that cannot be copied, or None for any other class."""
    if (
        not class_plans.is_built(kind)
        or made_classes.has_own_reducer(kind)
        or cloudpickle_internals.is_importable(kind)
    ):
        return None
    if recipe := recipes.arrived(kind):
        return recipe
    with contextlib.suppress(Unsendable):
        if (plan := class_plans.plan_for(pickler, kind)).must_rebuild:
            return class_plans.recipe_for(kind, plan)
    return None


def _rebuilt_outer_class(pickler: BasePickler, kind: type) -> type | None:
    """Return the class in whose body this one is, if running that body again makes both."""
    if "." not in kind.__qualname__ or kind.__module__ != "__main__":
        return None
    first, *steps, last = kind.__qualname__.split(".")
    outer = class_plans.scope_of(kind).get(first)
    for step in steps:
        outer = vars(outer).get(step) if isinstance(outer, type) else None
    if not isinstance(outer, type) or vars(outer).get(last) is not kind:
        return None
    return outer if recipe_of(pickler, outer) or _rebuilt_outer_class(pickler, outer) else None


def _by_copy(pickler: BasePickler, kind: type, plan: class_plans.ClassPlan, copy: Any) -> Any:
    """Reduce a class whose attributes can be copied, with a recipe if its hooks may need one."""
    statement, recipe = plan.statement, None
    without_recipe = _make_copy, (copy[1], None, False, None), (copy[2],), None, None, _fill_copy
    with contextlib.suppress(Unsendable):
        recipe = class_plans.recipe_for(kind, plan) if plan.hooks_need_body else None
    if statement is None or recipe is None:
        return without_recipe
    keywords = any(k.arg != "metaclass" for k in getattr(statement.node, "keywords", ()))
    if class_plans.only_declares(kind, statement, recipe):
        preferred = keywords or class_plans.has_fields(statement)
    elif keywords and all(
        name == "__init_subclass__" for _, name in class_plans.library_hooks(kind)
    ):
        preferred = True
    else:
        return without_recipe
    end, waiting = unfinished.begin(pickler, kind)
    prepared, variables = recipes.prepare(pickler, recipe)
    state = copy[2], waiting, variables
    return _make_copy, (copy[1], prepared, preferred, end), state, None, None, _fill_copy


def _make_copy(copy: Any, recipe: Prepared | None, preferred: bool, _end: None) -> Any:
    """Make the class that the copied attributes go into, empty or from its statement."""
    name, make, args, hooks = copy
    if (kind := definitions.known_class(name)) is not None:
        return kind
    ways: list[Any] = [functools.partial(make, *args)]
    if recipe:
        ways.insert(0 if preferred else 1, recipe.run)
    for way in ways:
        try:
            with definitions.hooks_removed(hooks):
                return definitions.register(name, way())
        except Exception as error:
            failure = error
    raise TransferError(
        f"The class `{args[1]}` cannot be copied: making it raised {type(failure).__name__}: "
        f"{failure}\n  Define it in a module that you import."
    ) from failure


def _fill_copy(kind: type, state: Any) -> None:
    try:
        definitions.fill_class(kind, state[0])
    except (AttributeError, TypeError):  # The metaclass may forbid changes to a finished class.
        for name, value in cloudpickle_internals.members_in(state[0]).items():
            type.__setattr__(kind, name, value)


def _by_recipe(pickler: BasePickler, kind: type, name: str, recipe: Recipe) -> Any:
    changes = later_changes(kind, recipe)
    for added in (value.name for value in changes.values() if type(value) is _AddedLater):
        raise Unsendable(
            f"cannot be copied, and its definition lacks `{added}`, which was added later",
            f"Put `{added}` in the body of the class.",
        )
    end, waiting = unfinished.begin(pickler, kind)
    prepared, variables = recipes.prepare(pickler, recipe)
    hooks = definitions.users_hooks(class_plans.undecorated(kind))
    outline = recipes.expected_outline(recipe, kind)
    state = waiting, variables, changes, _registered_subclasses(pickler, kind), outline
    return _make_from_recipe, (name, prepared, hooks, end), state, None, None, _finish


def later_changes(kind: type, recipe: Recipe) -> dict[str, Any]:
    """Return the attributes that the notebook may have set since the statement ran."""
    assigned = sources.attributes_assigned(recipe.scope, kind.__name__)
    codes = set(nested(recipe.steps.code))
    names = {name for code in codes for name in code.co_names}
    family = class_plans.family_of(kind)
    changes: dict[str, Any] = {}
    for name, value in list(vars(kind).items()):
        if type(value) is FunctionType and value.__globals__ is recipe.scope:
            if name in assigned or value.__name__ != name or name not in names:
                changes[name] = value
        elif name in assigned and class_plans.library_of(type(value)) in family:
            if name not in names:
                changes[name] = _AddedLater(name)
        elif name in assigned or (name[0] != "_" and _is_users_data(value, family)):
            changes[name] = value
    return changes


def _is_users_data(value: Any, family: set[str], depth: int = 4) -> bool:
    """Return whether a value is data, with nothing in it that the class's library made."""
    if isinstance(value, list | tuple | set | frozenset | dict) and depth:
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return all(type(p) in ATOMS or _is_users_data(p, family, depth - 1) for p in parts)
    is_descriptor = hasattr(type(value), "__get__")
    return not (is_code(value) or is_descriptor or class_plans.library_of(type(value)) in family)


class _AddedLater(NamedTuple):
    """This stands for a library's field that was added to a class after its statement."""

    name: str


def _has_python_hooks(kind: type) -> bool:
    hooks = (vars(owner)[name] for owner, name in class_plans.library_hooks(kind))
    return any(isinstance(hook, class_plans.METHODS) for hook in hooks)


def _registered_subclasses(pickler: BasePickler, kind: type) -> list[type]:
    """Return the notebook's subclasses that a library may find through this class.

    One model of an ORM names another in a string, and their base class holds all the tables.
    """
    if not _has_python_hooks(kind):
        return []
    scope = class_plans.scope_of(kind)
    subclasses: list[type] = type.__subclasses__(kind)
    named = [sub for sub in subclasses if scope.get(sub.__name__) is sub]
    return [sub for sub in named if id(sub) not in pickler.unfinished]


def _make_from_recipe(name: str, recipe: Prepared, hooks: list[Hook], _end: None) -> Any:
    if (kind := definitions.known_class(name)) is not None:
        return kind
    try:
        with definitions.hooks_removed(hooks):
            kind = recipe.run()
    except TransferError:
        if (kind := _made_earlier.get(name)) is None:
            raise
    if not isinstance(kind, type):
        raise TransferError(
            f"`{recipe.steps.name}` cannot be copied, and its definition does not give a class.\n"
            "  Define it in a module that you import."
        )
    recipe.remember(kind)
    if _has_python_hooks(kind) and all(base.__module__ != "__main__" for base in kind.__bases__):
        _made_earlier[name] = kind
    return definitions.register(name, kind)


def _finish(kind: type, state: Any) -> None:
    if definitions.is_complete(kind):
        return
    definitions.mark_complete(kind)
    *_, changes, _, outline = state
    for name, value in changes.items():
        old = vars(kind).get(name, _MISSING)
        # A name such as ctypes' `_fields_` can be set only once.
        is_final = name[0] == name[-1] == "_" and old is not _MISSING and not callable(value)
        if not is_final and not (type(old) is type(value) in ATOMS and old == value):
            setattr(kind, name, value)
    recipes.confirm(kind, kind.__name__, outline)
