"""This module works out whether a class can be copied, and which statement made it.

`built_classes` explains the choice, and acts on it.
"""

import ast
import dis
import enum
import struct
import sys
import typing
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from nbpar.adapters import cloudpickle_internals
from nbpar.transfer.code import statements
from nbpar.transfer.code.statements import Statement
from nbpar.transfer.objects.members import closure_of
from nbpar.transfer.objects.type_checks import ATOMS
from . import definitions, recipes
from .base import BasePickler, Unsendable
from .recipes import Recipe

#: cloudpickle knows how to copy what the hooks of these modules build.
_KNOWN = {"builtins", "abc", "enum", "typing", "typing_extensions", "collections", "__main__"}
METHODS = FunctionType, classmethod, staticmethod, property


class ClassPlan(NamedTuple):
    """This says how one class travels."""

    statement: Statement | None
    #: This says whether other statements could have made the class too.
    doubtful: bool
    #: This says whether copying the class would fail, or lose a part of it.
    must_rebuild: bool
    #: This says whether the library's hooks may go wrong on an empty class.
    hooks_need_body: bool


_plans: weakref.WeakKeyDictionary[type, ClassPlan] = weakref.WeakKeyDictionary()


def library_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0].lstrip("_") or "_"


def family_of(kind: type) -> set[str]:
    """Return the packages that a class's bases and metaclass come from."""
    owners = *kind.__mro__, *type(kind).__mro__
    return {
        library_of(owner) for owner in owners if owner.__module__ not in ("builtins", "__main__")
    }


def library_hooks(kind: type) -> list[tuple[type, str]]:
    hooks = definitions.creation_hooks(kind)
    return [hook for hook in hooks if str(hook[0].__module__).partition(".")[0] not in _KNOWN]


def is_built(kind: type) -> bool:
    """Return whether a library's code ran when a class was made."""
    if kind.__bases__ == (object,) and type(kind) is type:
        return False
    return not issubclass(kind, enum.Enum) and bool(library_hooks(kind))


def scope_of(kind: type) -> dict[str, Any]:
    """Return the namespace that a class was defined in."""
    for function in _functions_in(kind):
        if function.__globals__.get("__name__") == "__main__":
            return function.__globals__
    return vars(sys.modules["__main__"])


def _functions_in(kind: type) -> Iterator[FunctionType]:
    for member in list(vars(kind).values()):
        if issubclass(type(member), METHODS):
            member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if type(member) is FunctionType:
            yield member


def plan_for(pickler: BasePickler, kind: type) -> ClassPlan:
    if (plan := _plans.get(kind)) is None:
        statement, doubtful = _statement_of(kind)
        hooks = [vars(owner)[name] for owner, name in library_hooks(kind)]
        must = _has_hidden_fields(kind) or undecorated(kind) is not kind
        must = must or not pickler.can_copy(_librarys_members(kind, statement))
        plan = _plans[kind] = ClassPlan(
            statement, doubtful, must, _hooks_need_body(hooks, statement)
        )
    return plan


def _hooks_need_body(hooks: list[Any], statement: Statement | None) -> bool:
    """Return False for a class that has only methods, unless a hook may insist on one of them."""
    if statement is None:
        return False
    node = statement.node
    if not isinstance(node, ast.ClassDef) or node.keywords or has_fields(statement):
        return True
    codes = [getattr(getattr(hook, "__func__", hook), "__code__", None) for hook in hooks]
    steps = (step for code in filter(None, codes) for step in dis.get_instructions(code))
    return any(step.opname == "RAISE_VARARGS" for step in steps)


def has_fields(statement: Statement) -> bool:
    body = getattr(statement.node, "body", ())
    return any(isinstance(node, ast.Assign | ast.AnnAssign) for node in body)


def _has_hidden_fields(kind: Any) -> bool:
    """Return whether a class or its instances have room for more than Python would give them."""
    if type(kind).__basicsize__ > type.__basicsize__:
        return True
    base, slots = kind.__base__, vars(kind).get("__slots__", ())
    usual = 1 if isinstance(slots, str) else len(slots)
    usual += kind.__dictoffset__ != base.__dictoffset__
    usual += kind.__weakrefoffset__ != base.__weakrefoffset__
    return bool(kind.__basicsize__ > base.__basicsize__ + usual * struct.calcsize("P"))


def _librarys_members(kind: type, statement: Statement | None) -> list[Any]:
    """Return a class's members, without those that the user chose and the library did not make."""
    family = family_of(kind)
    written = statement.members if statement else set()
    members = cloudpickle_internals.members_in(cloudpickle_internals.split_class(kind)[2])
    return [v for n, v in members.items() if n not in written or library_of(type(v)) in family]


def _statement_of(kind: type) -> tuple[Statement | None, bool]:
    """Return the statement that made a class, and whether a different one fits too."""
    scope = scope_of(kind)
    found = statements.binding(scope, kind.__name__)
    classes = [statement for statement in found if isinstance(statement.node, ast.ClassDef)]
    call = statements.assigning(scope, kind, ast.Call)
    if call and _is_definition(call, kind, classes):
        return call, False
    if not classes:
        return None, False
    if kind.__module__ != "__main__" and undecorated(kind) is kind:
        return None, False
    source = undecorated(kind)
    codes = [f.__code__ for f in _functions_in(source) if f.__globals__ is scope]
    annotated = list(vars(source).get("__annotations__", ()))
    classes = [s for s in classes if s.qualname == source.__qualname__] or classes

    def likeness(statement: Statement) -> tuple[bool, bool]:
        fields = [ast.unparse(n.target) for n in statement.node.body if type(n) is ast.AnnAssign]
        return any(map(statement.contains, codes)), fields == annotated

    best = max(map(likeness, classes))
    classes = [statement for statement in classes if likeness(statement) == best]
    return classes[-1], len({statement.text for statement in classes}) > 1


def _is_definition(call: Statement, kind: type, classes: list[Statement]) -> bool:
    """Return whether the call that gave a class its name made the class, and did nothing else."""
    name = _first_name(call.node.value)
    function = scope_of(kind).get(name)
    if type(function) is FunctionType and function.__globals__ is scope_of(kind):
        factory = statements.defining(function.__globals__, function)
        inert = ast.ClassDef, ast.Import, ast.ImportFrom, ast.Return
        body = factory.node.body[bool(ast.get_docstring(factory.node)) :] if factory else []
        made_there = kind.__qualname__.startswith(f"{name}.<locals>.")
        return made_there and bool(body) and all(isinstance(node, inert) for node in body)
    # A call such as `random.choice(models)` only picks a class that a statement made.
    return not classes or call.name == kind.__name__ or undecorated(kind) is not kind


def undecorated(kind: type) -> type:
    """Return the user's own class, if a decorator replaced it by a subclass of the same name."""
    base = kind.__bases__[0]
    same_name = base.__name__ == kind.__name__ and base.__module__ == "__main__"
    replaced = same_name and type(base) is not type(kind)
    return base if replaced else kind


def recipe_for(kind: type, plan: ClassPlan) -> Recipe:
    """Return a class's recipe, or raise `Unsendable` if its statement cannot run again."""
    if (statement := plan.statement) is None:
        raise Unsendable(
            f"is a class that {library_of(library_hooks(kind)[0][0])} built, which cannot be copied, "
            "and no statement was found that makes it",
            recipes.MOVE_IT,
        )
    scope, source = scope_of(kind), undecorated(kind)
    given = statement.local_values(map(closure_of, _functions_in(source)))
    # A class that the statement named may have been redefined since, even by the statement itself.
    for used in (*_classes_used(source), *([source] if source is not kind else [])):
        name = used.__name__
        was_read = name in statement.reads or name in statement.evaluated_annotations
        is_lost = name in statement.local_names or scope.get(name) is not used
        if was_read and is_lost and used is not kind and used.__module__ == "__main__":
            given[name] = used
    postponed = recipes.has_postponed_annotations(scope, source)
    return recipes.write(statement, scope, given, postponed=postponed, doubtful=plan.doubtful)


def _classes_used(kind: type) -> Iterator[type]:
    """Yield a class's bases, and the classes in its annotations."""
    queue = [*kind.__bases__, *vars(kind).get("__annotations__", {}).values()]
    for part in queue:
        queue += typing.get_args(part)
        if isinstance(part, type):
            yield part


def only_declares(kind: type, statement: Statement, recipe: Recipe) -> bool:
    """Return whether a statement reads only code and constants, and calls only its own library."""
    inputs, allowed = recipe.inputs(), family_of(kind) | {"dataclasses", "typing"}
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


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset, dict):
        return all(map(_is_plain_data, value.items() if type(value) is dict else value))
    return type(value) in ATOMS or library_of(type(value)) in ("numpy", "pandas", "torch")
