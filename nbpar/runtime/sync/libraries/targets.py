"""A target is the thing inside a library that one of the user's statements acts on."""

from types import BuiltinFunctionType, ModuleType
from typing import NamedTuple

from nbpar.transfer.code.code_names import is_users_module
from nbpar.transfer.code.library_objects import has_only_identity
from nbpar.transfer.objects.type_checks import is_code
from . import known
from .effects import Effect, Form
from .paths import Access, Path, home_of, is_a, members, module_of, package_of, take_step
from .verbs import Verb, verb_of


class Target(NamedTuple):
    """This is a path into a library, and what the user's code does with the object at its end."""

    form: Form
    path: Path

    @property
    def name(self) -> str:
        names = [key for step, key in self.path.steps if step is Access.ATTRIBUTE]
        return str(names[-1]) if names else ""

    @property
    def verb(self) -> Verb:
        return verb_of(self.name) if self.form is Form.CALLS else Verb.OTHER

    @property
    def looks_like_a_setting(self) -> bool:
        return self.form is not Form.CALLS or self.verb.changes_state


def target_of(statement: Effect, start: Path) -> Target | None:
    """Return a statement's target, or None if it is none of nbpar's business.

    ``start`` is the path of its first name. This raises if the path leads nowhere at present.
    """
    steps, path = (*start.steps, *statement.steps), Path(start.module)
    obj, assigns = path.follow(), statement.form is Form.ASSIGNS
    for step, key in steps[:-1] if assigns else steps:
        if step is Access.CALL and known.is_carried(path.module, path.steps[-1][1]):
            return None
        obj, path = take_step(obj, step, key), path.then(step, key)
        if is_a(obj, ModuleType) or known.is_left_alone(path):
            path = home_of(obj) or path
        if known.is_left_alone(path, obj) and not is_a(obj, ModuleType):
            return None
    target = Target(statement.form, path.then(*steps[-1]) if assigns else path)
    if target.verb is Verb.PER_WORKER or (
        not assigns and known.is_carried(path.module, target.name)
    ):
        return None
    if known.is_left_alone(path) and not (assigns and known.may_be_patched(path)):
        return None
    # The attributes of the user's own modules travel with the code that reads them.
    in_users_module = is_users_module(path.module) and len(path.steps) < 2
    if statement.form is not Form.CALLS and in_users_module and is_users_module(module_of(obj)):
        return None
    return target


def getter_of(path: Path, setter: object) -> Path | None:
    """Return the path of ``get_x`` for a C function ``set_x``, if the same module has one."""
    if not is_a(setter, BuiltinFunctionType) or len(path.steps) != 1:
        return None
    name = str(path.steps[0][1])
    is_pair = name.startswith("set") and f"g{name[1:]}" in members(path.parent.follow())
    return path.parent.then(Access.ATTRIBUTE, f"g{name[1:]}") if is_pair else None


def is_shared_object(obj: object) -> bool:
    """Return whether an object of a library is meant to exist once, and not to be copied."""
    kind = type(obj)
    return has_only_identity(kind) and not is_code(obj) and not is_users_module(kind.__module__)


def changes_its_argument(target: Target, argument: object) -> bool:
    """Return whether a call sets up one of the user's objects, which travels by itself."""
    package = package_of(target.path.module)
    is_librarys_kind = any(
        package_of(base.__module__) == package for base in type(argument).__mro__
    )
    code = getattr(target.path.follow(), "__code__", None) if is_librarys_kind else None
    return bool(code and not is_code(argument) and {"setattr", "delattr"} & set(code.co_names))
