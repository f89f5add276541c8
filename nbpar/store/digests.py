"""This module makes the digests of scheme 2, which stores now use.

Two things that can give different results must get different digests, and one thing must get the
same digest in every kernel. Scheme 1, in `first_digests`, keeps the second rule. Most methods here
take its digest and add what it leaves out, such as the module of a built-in function. A store that
has these digests is refused if one changes, so any further change needs a new scheme.
"""

import enum
import gc
import io
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from nbpar.adapters import numba_internals, torch_internals
from nbpar.adapters.cloudpickle_internals import is_importable
from nbpar.runtime.sync.libraries.paths import is_a, is_standard, members, module_of, package_of
from nbpar.transfer.code.code_names import imports_in, is_users_module, names_in, users_file
from nbpar.transfer.held.offers import OFFERS
from nbpar.transfer.objects import type_checks
from nbpar.transfer.objects.members import attributes_of, closure_of
from nbpar.transfer.pickler import recipe_of
from nbpar.transfer.reducers import archives, built_classes, rng, stdlib, torch_modules
from nbpar.transfer.reducers.recipes import Recipe
from . import origins
from .first_digests import joined, state_in
from .remembering import RememberingDigester

#: These attributes of a class are not its data.
_ABOUT_A_CLASS = {"__doc__", "__module__", "__qualname__", "__firstlineno__"}


def _is_special(name: str) -> bool:
    return name[:2] == name[-2:] == "__"


class Digester(RememberingDigester):
    """This makes digests. With ``split``, each global gets one in `parts`, to name a change."""

    def __init__(self, *, split: bool) -> None:
        super().__init__(split=split)
        #: These are the libraries that anything digested so far comes from, or imports.
        self.packages: set[str] = set()
        #: These are the user's modules that were met, and those that functions import as they run.
        self._modules: dict[int, ModuleType] = {}
        self.imported: set[str] = set()
        self._mentioned: set[str] = set()

    def attributes_in_reach(self, *modules: Any) -> list[str]:
        """Add the attributes that any code met so far may read of the user's modules, to `parts`.

        A module can reach the code that reads it as an argument. Return the labels that are new.
        """
        before, count = set(self.parts), -1
        while count < len(self.parts):
            count = len(self.parts)
            for module in (*modules, *self._modules.values()):
                self._attributes(module, frozenset(self._mentioned), set())
        return sorted(self.parts.keys() - before)

    def _describe(self, value: Any) -> bytes:
        kind = type(value)
        # The notebook may have changed a pinned object, but the workers have it as it was.
        if (pin := OFFERS.pins.get(id(value))) and (as_pinned := pin.copy()) is not value:
            return self.digest(as_pinned)
        if issubclass(kind, ModuleType):
            return self._module(value)
        if issubclass(kind, set | frozenset):
            return joined(super()._describe(value), self._all("of", kind, attributes_of(value)))
        # Workers reseed a generator, so only its kind counts, unless it is an item's own.
        if rng.is_generator(kind) and (self._split or rng.is_librarys(value)):
            return self._all("generator", kind, type(getattr(value, "bit_generator", None)))
        return super()._describe(value)

    def _module(self, module: ModuleType) -> bytes:
        held = members(module)
        self.packages.add(package_of(name := str(held.get("__name__"))))
        if users_file(module):
            self._modules[id(module)] = module
            return self._all("module", name, None if self._split else origins.file_digests([name]))
        if type(module) is ModuleType and not origins.module_with(held):  # The user has built it.
            return self._all("built", {n: v for n, v in sorted(held.items()) if not _is_special(n)})
        return joined("module", name)

    def _reduction(self, value: Any, reduction: Any) -> bytes:
        kind = type(value)
        if (contents := torch_modules.contents(value) or archives.contents(value)) is not None:
            return self._all("contents", kind.__name__, contents)
        if recipe := recipe_of(value):
            return self._recipe(recipe)
        if numba_internals.is_instance_type(kind):
            parts = numba_internals.class_of(value), numba_internals.fields_of(value)
            return self._all("jitclass", *parts)
        if jitted := numba_internals.compiled_function_parts(value):
            return self._all("compiled", *jitted)  # Its pickle has a new id in each kernel.
        if reduction is None:
            return self._unpicklable(value)
        if isinstance(reduction, str):
            return self._named(value, reduction)
        maker = reduction[0]
        # A library may rename its private function that rebuilds an object.
        is_function = type(maker) is FunctionType or type(maker) is BuiltinFunctionType
        maker = None if is_function and not is_users_module(maker.__module__) else maker
        return joined("object", *map(self.digest, (kind, maker, *state_in(reduction))))

    def _unpicklable(self, value: Any) -> bytes:
        """Digest what can be seen of a file or a lock, say, which a set-up makes in each worker."""
        kind = type(value)
        if is_users_module(kind.__module__):
            return self._all("opaque", kind, attributes_of(value))
        path = getattr(value, "name", None) if issubclass(kind, io.IOBase) else None
        wrapped = attributes_of(value).get("__wrapped__")
        return self._all("opaque", kind, path if isinstance(path, str) else None, wrapped)

    def _named(self, value: Any, name: str) -> bytes:
        """Digest what pickle saves as a name alone, as it does a built-in function or a ufunc."""
        if module := origins.public_module(value, name):
            self.packages.add(package_of(module))
            return joined("name", module, name)
        # The result of `np.frompyfunc` shows its function to the garbage collector alone.
        held = [part for part in gc.get_referents(value) if callable(part)]
        return self._all("named", name, module_of(value), attributes_of(value), held)

    def _recipe(self, recipe: Recipe) -> bytes:
        """Digest a definition that travels as its statement, by that and all that it reads."""
        scope, names = recipe.scope, names_in(recipe.steps.code)
        self._mentioned |= names.mentioned
        reads = {*names.reads, *recipe.steps.annotated} - {*recipe.given, recipe.steps.name}
        used = [self._global(scope, n) for n in sorted(reads & scope.keys()) if not _is_special(n)]
        return joined(self._all("recipe", recipe.steps.text, recipe.given), *used)

    def _function(self, function: FunctionType) -> bytes:
        scope, code = function.__globals__, function.__code__
        if stdlib.is_dispatcher(function):
            return super()._function(function)
        is_librarys = (home := origins.library_with(scope)) is not None
        if is_librarys and not is_users_module(function.__module__) and is_importable(function):
            self.packages.add(package_of(function.__module__))
            return super()._function(function)
        if compiled := torch_internals.compiled_function_parts(function):
            return self._all("compiled", compiled[-1])
        if recipe := recipe_of(function):
            return self._recipe(recipe)
        cells = list(map(closure_of(function).get, code.co_freevars))
        state = cells, function.__defaults__, function.__kwdefaults__, vars(function)
        # A library's inner function counts by name, so that upgrading the library changes nothing.
        has_name = code.co_name != "<lambda>" and code.co_filename != "<string>"
        if is_librarys and has_name:
            self.packages.add(package_of(home))
            return self._all("inner", home, getattr(code, "co_qualname", code.co_name), *state)
        used = [] if is_librarys else self._used_by(function, cells)
        return joined(self._all("function", code, *state), *used)

    def _used_by(self, function: FunctionType, cells: list[Any]) -> list[bytes]:
        """Digest the globals and the modules that one of the user's functions reads."""
        scope, names = function.__globals__, names_in(function.__code__)
        self._mentioned |= names.mentioned
        reads = sorted(
            n for n in {*names.reads, *names.quoted} if n in scope and not _is_special(n)
        )
        used, seen = [self._global(scope, name) for name in reads], set[int]()
        for value in (*(scope[name] for name in reads), *cells):
            used += self._attributes(value, names.mentioned, seen)
        imported = imports_in(function.__code__, scope.get("__package__"))
        self.packages.update(map(package_of, imported))
        self.imported.update(imported)
        return used if self._split else [*used, *origins.file_digests(imported).values()]

    def add_variable(self, scope: dict[str, Any], name: str) -> None:
        """Give a notebook's variable a digest in `parts`, though no code reads it by name."""
        if not _is_special(name):
            self._global(scope, name)

    def _global(self, scope: dict[str, Any], name: str) -> bytes:
        # Only a module's globals have a label that no other variable can have.
        if origins.module_with(scope):
            return super()._global(scope, name)
        return self._all(name, scope[name])

    def _class(self, kind: type) -> bytes:
        if recipe := recipe_of(kind):
            changes = built_classes.later_changes(kind, recipe)
            return joined(self._recipe(recipe), self.digest(changes))
        name, module = kind.__qualname__, str(kind.__module__)
        public = origins.public_module(kind, name)
        # A class that was made at run time has the module of the code that made it.
        is_made = kind.__flags__ & type_checks.HEAP_TYPE and "__module__" in vars(kind)
        if public or not is_made:
            self.packages.add(package_of(module))
            return joined("class", public or module, name)
        held = self._members(kind)
        if not is_users_module(module) and not is_standard(module) and "<locals>" not in name:
            # A library's other data, such as a cache, may differ in each kernel.
            held = {n: v for n, v in held.items() if type(v) in (FunctionType, *type_checks.ATOMS)}
        return self._all("class", module, name, type(kind), kind.__bases__, held)

    def _members(self, kind: type) -> dict[str, Any]:
        found, is_enum = super()._members(kind), issubclass(kind, enum.Enum)
        for name, member in sorted(vars(kind).items()):
            is_code = callable(member) or is_a(member, property)
            if _is_special(name) and name not in _ABOUT_A_CLASS and "annotate" not in name:
                # A method may be wrapped, as `__getitem__` is by `lru_cache`.
                if is_code or (type(member) in type_checks.ATOMS and member is not None):
                    found[name] = member
            elif name[0] == name[-1] == "_" and name[1:2] != "_" and not is_enum:
                found[name] = member
        found.pop("__hash__", None)  # The one that attrs writes holds a new number in each kernel.
        return found

    def _subclass(self, value: Any, module: str, *usual: str) -> type | None:
        is_usual = type(value) in type_checks.loaded_classes(module, *usual)
        self.packages.add(module)
        return None if is_usual else type(value)

    def _array(self, array: Any) -> bytes:
        kind = self._subclass(array, "numpy", "ndarray", "memmap")
        fill = array.fill_value if type_checks.is_instance(array, "numpy.ma", "MaskedArray") else 0
        found = super()._array(array)
        return joined(found, self._all("of", kind, fill)) if kind else found

    def _tensor(self, tensor: Any) -> bytes:
        kind = self._subclass(tensor, "torch", "Tensor")
        public = {name: value for name, value in vars(tensor).items() if name[:1] != "_"}
        shape = tuple(tensor.shape) if tensor.is_meta else None
        layout = str(tensor.dtype), str(tensor.layout), tensor.requires_grad, shape
        return joined(super()._tensor(tensor), self._all("of", kind, public, *layout))

    def _frame(self, frame: Any) -> bytes:
        kind = self._subclass(frame, "pandas", "DataFrame", "Series", "Index", "RangeIndex")
        extras = getattr(frame, "attrs", None), _frequency(frame)
        return joined(super()._frame(frame), self._all("of", kind, *extras))

    def _column(self, column: Any) -> bytes:
        return joined(super()._column(column), str(column.dtype))


def _frequency(frame: Any) -> str | None:
    has_one = type_checks.is_instance(frame, "pandas", "DatetimeIndex", "TimedeltaIndex")
    return frame.freqstr if has_one else None
