"""A target is the thing inside a library that one of the user's statements acts on."""

import dis
import functools
import itertools
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from nbpar.transfer.code.code_names import is_users_module
from nbpar.transfer.code.library_objects import has_only_identity
from nbpar.transfer.objects.type_checks import is_code
from . import known
from .effects import Effect, Form
from .paths import Access, Path, home_of, is_a, module_of, package_of, take_step
from .verbs import EXTENDS, Verb, verb_of, words_in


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
        return verb_of(self.name) if self.form in (Form.CALLS, Form.CALLS_METHOD) else Verb.OTHER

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
    if statement.form is Form.CHANGES_RESULT and (is_a(obj, type) or is_users_module(path.module)):
        return None  # The result is a new object, or the user's own.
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


def method_target(statement: Effect, namespace: dict[str, Any]) -> Target | None:
    """Return the target of a call such as ``freezer.start()``, if it may change a library.

    Nearly all methods change only their own object. So this takes just those that have a name like
    `register`, or whose own code assigns to a module.
    """
    if statement.form is not Form.CALLS or statement.in_workers or len(statement.steps) != 1:
        return None
    name, obj = statement.steps[0][1], namespace.get(statement.name)
    method = next((vars(base)[name] for base in type(obj).__mro__ if name in vars(base)), None)
    if type(method) is not FunctionType:
        return None
    home = str(method.__globals__.get("__name__"))
    if is_users_module(home) or known.is_left_alone(Path(home), obj):
        return None
    path = Path("__main__", ((Access.ATTRIBUTE, statement.name), *statement.steps))
    changes_library = words_in(name) & EXTENDS or _assigns_to_a_module(method)
    return Target(Form.CALLS_METHOD, path) if changes_library else None


@functools.lru_cache(maxsize=1024)
def _assigns_to_a_module(method: FunctionType) -> bool:
    """Return whether a function has ``module.x = ...``, or is a setter that assigns a global."""
    is_setter = verb_of(method.__name__).changes_state
    for before, step in itertools.pairwise(dis.get_instructions(method)):
        holder = method.__globals__.get(before.argval) if before.opname == "LOAD_GLOBAL" else None
        if step.opname == "STORE_ATTR" and is_a(holder, ModuleType):
            return True
        if step.opname == "STORE_GLOBAL" and is_setter:
            return True
    return False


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
