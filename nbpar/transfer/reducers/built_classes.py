"""These reducers send the classes that a library's metaclass or base class helped to build.

`definitions` copies a class by making an empty one and setting its attributes. That loses the
fields if the metaclass is written in C, and fails if the library added something that cannot be
pickled. Such a class is made again from its statement (see `recipes`).

Any other class is copied. But the library's hooks would then see an empty class, and register it
with no fields or under no name. So if the statement only declares fields, and thus does nothing
else when it runs, it supplies the class that the attributes are copied into. The remaining hole is
a statement that also calls other code: its hooks still see an empty class.

A metaclass with a reducer in `copyreg` says for itself how its classes are made.
"""

import ast
import contextlib
import copyreg
import ctypes
import dis
import enum
import functools
import importlib
import operator
import sys
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from nbpar.adapters import cloudpickle_internals
from nbpar.errors import TransferError
from nbpar.transfer.code import class_ids, sources, statements
from nbpar.transfer.code.code_names import nested
from nbpar.transfer.code.statements import Statement
from nbpar.transfer.objects.members import closure_of
from nbpar.transfer.objects.type_checks import ATOMS, HEAP_TYPE
from . import definitions, recipes, unfinished
from .base import BasePickler, Unsendable
from .definitions import Hook
from .recipes import Prepared, Recipe

#: cloudpickle knows how to copy what the hooks of these modules build.
_KNOWN = {"builtins", "abc", "enum", "typing", "typing_extensions", "collections", "__main__"}
_METHODS = FunctionType, classmethod, staticmethod, property
_MISSING = object()


class _Plan(NamedTuple):
    """This says how one class travels."""

    statement: Statement | None
    #: This says whether other statements could have made the class too.
    doubtful: bool
    #: This says whether copying the class would fail, or lose a part of it.
    must_rebuild: bool
    #: This says whether the library's hooks may go wrong on an empty class.
    hooks_need_body: bool


_plans: weakref.WeakKeyDictionary[type, _Plan] = weakref.WeakKeyDictionary()
#: A library may refuse to register one class twice, so a worker keeps these for later runs.
_made_earlier: dict[str, type] = {}


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0].lstrip("_") or "_"


def _library_hooks(kind: type) -> list[tuple[type, str]]:
    hooks = definitions.creation_hooks(kind)
    return [hook for hook in hooks if str(hook[0].__module__).partition(".")[0] not in _KNOWN]


def _is_built(kind: type) -> bool:
    if kind.__bases__ == (object,) and type(kind) is type:
        return False
    return not issubclass(kind, enum.Enum) and bool(_library_hooks(kind))


def refine(pickler: BasePickler, kind: type, copy: Any) -> Any:
    """Return the reduction for a class, given the one that would copy it."""
    if copy[0] is not definitions.make_class:
        return copy
    name = copy[1][0]
    if not kind.__flags__ & HEAP_TYPE:
        return _by_any_name(kind)
    if has_own_reducer(kind):
        where = kind.__module__, kind.__qualname__
        return _make_by_reducer, (name, *where, copyreg.dispatch_table[type(kind)](kind)[:2])
    if outer := _rebuilt_outer_class(pickler, kind):
        return _make_by_call, (name, getattr, (outer, kind.__name__))
    if not _is_built(kind):
        return copy
    if recipe := recipes.arrived(kind):
        return _by_recipe(pickler, kind, name, recipe)
    if call := _ctypes_call(kind):
        return _make_by_call, (name, *call)
    plan = _plan(pickler, kind)
    if plan.must_rebuild:
        return _by_recipe(pickler, kind, name, _recipe(kind, plan))
    return _by_copy(pickler, kind, plan, copy)


def _by_any_name(kind: type) -> Any:
    """Reduce a class that is written in C and misstates its module. A copy would have no code."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and module.__name__ != "__main__":
            for name, value in list(vars(module).items()):
                if value is kind:
                    return _imported, (module.__name__, name)
    raise Unsendable(
        "is a class that is written in C, and no module has it", "Look it up inside the function."
    )


def _imported(module: str, qualname: str) -> Any:
    return operator.attrgetter(qualname)(importlib.import_module(module))


def recipe_of(pickler: BasePickler, kind: type) -> Recipe | None:
    """Return the recipe of a class that cannot be copied, or None for any other class."""
    if not _is_built(kind) or has_own_reducer(kind) or cloudpickle_internals.is_importable(kind):
        return None
    if recipe := recipes.arrived(kind):
        return recipe
    with contextlib.suppress(Unsendable):
        if (plan := _plan(pickler, kind)).must_rebuild:
            return _recipe(kind, plan)
    return None


def _scope(kind: type) -> dict[str, Any]:
    for function in _functions_in(kind):
        if function.__globals__.get("__name__") == "__main__":
            return function.__globals__
    return vars(sys.modules["__main__"])


def _functions_in(kind: type) -> Iterator[FunctionType]:
    for member in list(vars(kind).values()):
        if issubclass(type(member), _METHODS):
            member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if type(member) is FunctionType:
            yield member


def _plan(pickler: BasePickler, kind: type) -> _Plan:
    if (plan := _plans.get(kind)) is None:
        statement, doubtful = _statement_of(kind)
        hooks = [vars(owner)[name] for owner, name in _library_hooks(kind)]
        in_c = any(isinstance(h, BuiltinFunctionType | WrapperDescriptorType) for h in hooks)
        must = in_c or _has_hidden_fields(kind) or _undecorated(kind) is not kind
        must = must or not pickler.can_copy(_librarys_members(kind, statement))
        plan = _plans[kind] = _Plan(statement, doubtful, must, _hooks_need_body(hooks, statement))
    return plan


def _hooks_need_body(hooks: list[Any], statement: Statement | None) -> bool:
    """Return False for a class that has only methods, unless a hook may insist on one of them."""
    if statement is None:
        return False
    node = statement.node
    if not isinstance(node, ast.ClassDef) or node.keywords or _has_fields(statement):
        return True
    codes = [getattr(getattr(hook, "__func__", hook), "__code__", None) for hook in hooks]
    steps = (step for code in filter(None, codes) for step in dis.get_instructions(code))
    return any(step.opname == "RAISE_VARARGS" for step in steps)


def _has_fields(statement: Statement) -> bool:
    body = getattr(statement.node, "body", ())
    return any(isinstance(node, ast.Assign | ast.AnnAssign) for node in body)


def _has_hidden_fields(kind: Any) -> bool:
    """Return whether a class's instances have room for more than Python itself would give them."""
    base, slots = kind.__base__, vars(kind).get("__slots__", ())
    usual = 1 if isinstance(slots, str) else len(slots)
    usual += kind.__dictoffset__ != base.__dictoffset__
    usual += kind.__weakrefoffset__ != base.__weakrefoffset__
    return bool(kind.__basicsize__ > base.__basicsize__ + usual * ctypes.sizeof(ctypes.c_void_p))


def _librarys_members(kind: type, statement: Statement | None) -> list[Any]:
    """Return a class's members, without those that the user chose and the library did not make."""
    family = _family(kind)
    written = statement.members if statement else set()
    members = cloudpickle_internals.members_in(cloudpickle_internals.split_class(kind)[2])
    return [v for n, v in members.items() if n not in written or _package(type(v)) in family]


def _statement_of(kind: type) -> tuple[Statement | None, bool]:
    """Return the statement that made a class, and whether a different one fits too."""
    scope = _scope(kind)
    found = statements.binding(scope, kind.__name__)
    call = statements.assigning(scope, kind, ast.Call)
    if call or not (classes := [s for s in found if isinstance(s.node, ast.ClassDef)]):
        return call, False
    if kind.__module__ != "__main__" and _undecorated(kind) is kind:
        return None, False
    source = _undecorated(kind)
    codes = [f.__code__ for f in _functions_in(source) if f.__globals__ is scope]
    annotated = list(vars(source).get("__annotations__", ()))
    classes = [s for s in classes if s.qualname == source.__qualname__] or classes

    def fit(statement: Statement) -> tuple[bool, bool]:
        fields = [ast.unparse(n.target) for n in statement.node.body if type(n) is ast.AnnAssign]
        return any(map(statement.contains, codes)), fields == annotated

    best = max(map(fit, classes))
    classes = [statement for statement in classes if fit(statement) == best]
    return classes[-1], len({statement.text for statement in classes}) > 1


def _undecorated(kind: type) -> type:
    """Return the user's own class, if a decorator replaced it by a subclass of the same name."""
    base = kind.__bases__[0]
    same_name = base.__name__ == kind.__name__ and base.__module__ == "__main__"
    replaced = same_name and type(base) is not type(kind)
    return base if replaced else kind


def _recipe(kind: type, plan: _Plan) -> Recipe:
    if (statement := plan.statement) is None:
        raise Unsendable(
            f"is a class that {_package(_library_hooks(kind)[0][0])} built, which cannot be copied, "
            "and no statement was found that makes it",
            recipes.MOVE_IT,
        )
    scope, source = _scope(kind), _undecorated(kind)
    given = statement.local_values(map(closure_of, _functions_in(source)))
    for name in statement.reads:
        # The statement replaced what it read, as `A = wrap(A)` and `class A(A)` do.
        if name == statement.name and given.get(name, scope.get(name)) is kind:
            earlier = [base for base in kind.__mro__[1:] if base.__name__ == name]
            given[name] = earlier[0] if earlier else kind
    postponed = recipes.has_postponed_annotations(scope, source)
    return recipes.write(statement, scope, given, postponed=postponed, doubtful=plan.doubtful)


def _rebuilt_outer_class(pickler: BasePickler, kind: type) -> type | None:
    """Return the class in whose body this one is, if running that body again makes both."""
    if "." not in kind.__qualname__ or kind.__module__ != "__main__":
        return None
    first, *steps, last = kind.__qualname__.split(".")
    outer = _scope(kind).get(first)
    for step in steps:
        outer = vars(outer).get(step) if isinstance(outer, type) else None
    if not isinstance(outer, type) or vars(outer).get(last) is not kind:
        return None
    return outer if recipe_of(pickler, outer) or _rebuilt_outer_class(pickler, outer) else None


def _ctypes_call(kind: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """Return the call that makes an array or pointer type of ctypes, which no statement defines."""
    if kind.__bases__ == (ctypes.Array,) and kind.__name__.endswith(f"_Array_{kind._length_}"):
        return operator.mul, (kind._type_, kind._length_)
    if kind.__name__.startswith("LP_") and kind.__bases__[0].__module__ == "_ctypes":
        return ctypes.POINTER, (kind._type_,)
    return None


def _make_by_call(name: str, make: Any, args: tuple[Any, ...]) -> Any:
    known = class_ids.class_with_id(name)
    return definitions.register(name, make(*args)) if known is None else known


def _by_copy(pickler: BasePickler, kind: type, plan: _Plan, copy: Any) -> Any:
    """Reduce a class whose attributes can be copied, with a recipe if its hooks may need one."""
    statement, recipe = plan.statement, None
    without_recipe = _make_copy, (copy[1], None, False, None), (copy[2],), None, None, _fill_copy
    with contextlib.suppress(Unsendable):
        recipe = _recipe(kind, plan) if plan.hooks_need_body else None
    if statement is None or recipe is None:
        return without_recipe
    keywords = any(k.arg != "metaclass" for k in getattr(statement.node, "keywords", ()))
    if _only_declares(kind, statement, recipe):
        preferred = keywords or _has_fields(statement)
    elif keywords and all(name == "__init_subclass__" for _, name in _library_hooks(kind)):
        preferred = True
    else:
        return without_recipe
    end, waiting = unfinished.begin(pickler, kind)
    prepared, variables = recipes.prepare(pickler, recipe)
    state = copy[2], waiting, variables
    return _make_copy, (copy[1], prepared, preferred, end), state, None, None, _fill_copy


def _family(kind: type) -> set[str]:
    """Return the packages that a class's bases and metaclass come from."""
    owners = *kind.__mro__, *type(kind).__mro__
    return {_package(owner) for owner in owners if owner.__module__ not in ("builtins", "__main__")}


def _only_declares(kind: type, statement: Statement, recipe: Recipe) -> bool:
    """Return whether a statement reads only code and constants, and calls only its own library."""
    inputs, allowed = recipe.inputs(), _family(kind) | {"dataclasses", "typing"}
    for called in statement.called:
        value = inputs.get(_first_name(called))
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        if str(home).partition(".")[0] not in allowed:
            return False
    return all(recipes.is_type_like(value) or _is_plain_data(value) for value in inputs.values())


def _first_name(node: Any) -> str:
    """Return the name that a chain of attributes, calls and subscripts starts with."""
    while inner := getattr(node, "func", None) or getattr(node, "value", None):
        node = inner
    return getattr(node, "id", "")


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
    hooks = definitions.users_hooks(_undecorated(kind))
    outline = recipes.expected_outline(recipe, kind)
    state = waiting, variables, changes, _registered_subclasses(pickler, kind), outline
    return _make_from_recipe, (name, prepared, hooks, end), state, None, None, _finish


def later_changes(kind: type, recipe: Recipe) -> dict[str, Any]:
    """Return the attributes that the notebook may have set since the statement ran."""
    assigned = sources.attributes_assigned(recipe.scope, kind.__name__)
    codes = set(nested(recipe.steps.code))
    names = {name for code in codes for name in code.co_names}
    family = _family(kind)
    changes: dict[str, Any] = {}
    for name, value in list(vars(kind).items()):
        if type(value) is FunctionType and value.__globals__ is recipe.scope:
            if name in assigned or value.__name__ != name or name not in names:
                changes[name] = value
        elif name in assigned and _package(type(value)) in family:
            if name not in names:
                changes[name] = _AddedLater(name)
        elif name in assigned or (name[0] != "_" and _is_plain_data(value)):
            changes[name] = value
    return changes


class _AddedLater(NamedTuple):
    """This stands for a library's field that was added to a class after its statement."""

    name: str


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset, dict):
        return all(map(_is_plain_data, value.items() if type(value) is dict else value))
    return type(value) in ATOMS or _package(type(value)) in ("numpy", "pandas", "torch")


def _registered_subclasses(pickler: BasePickler, kind: type) -> list[type]:
    """Return the notebook's subclasses that a library may find through this class.

    One model of an ORM names another in a string, and their base class holds all the tables.
    """
    if not any(type(vars(owner)[name]) in _METHODS for owner, name in _library_hooks(kind)):
        return []
    scope = _scope(kind)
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
    if all(base.__module__ != "__main__" for base in kind.__bases__):
        _made_earlier[name] = kind
    return definitions.register(name, kind)


def _finish(kind: type, state: Any) -> None:
    if definitions.is_complete(kind):
        return
    definitions.mark_complete(kind)
    *_, changes, _, outline = state
    for name, value in changes.items():
        old = vars(kind).get(name, _MISSING)
        if not (name[0] == name[-1] == "_" and old is not _MISSING and not callable(value)):
            setattr(kind, name, value)
    recipes.confirm(kind, kind.__name__, outline)


def has_own_reducer(kind: type) -> bool:
    """Return whether a class's metaclass has a reducer in `copyreg` that makes the class again."""
    meta = type(kind)
    if meta not in copyreg.dispatch_table or not meta.__flags__ & HEAP_TYPE:
        return False
    try:
        reduction = copyreg.dispatch_table[meta](kind)
    except Exception:  # A library may register a reducer only to forbid pickling.
        return False
    return isinstance(reduction, tuple) and not any(part is not None for part in reduction[2:])


def _make_by_reducer(name: str, module: str, qualname: str, call: tuple[Any, Any]) -> Any:
    """Return a class that its module has by itself, or else make it as its reducer says."""
    if (kind := class_ids.class_with_id(name)) is not None:
        return kind
    with contextlib.suppress(ImportError, AttributeError):
        if module != "__main__":
            kind = _imported(module, qualname)
    if kind is None or class_ids.has_arrived(kind):
        return _make_by_call(name, *call)
    return kind


def with_added_classes(module: ModuleType) -> Any:
    """Reduce a module that holds classes with a reducer of their own, or return None.

    A library may add those at run time, and code then reads them as attributes of the module.
    """
    name = getattr(module, "__name__", None)
    metas = [meta for meta in list(copyreg.dispatch_table) if issubclass(meta, type)]
    if not any(meta.__module__ == name != "__main__" for meta in metas):
        return None
    members = {n: v for n, v in vars(module).items() if type(v) in metas and has_own_reducer(v)}
    return importlib.import_module, (name,), members, None, None, _add_classes


def _add_classes(module: ModuleType, members: dict[str, type]) -> None:
    vars(module).update(members)
