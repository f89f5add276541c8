"""A snapshot is the state, at one moment, of the places that one statement can have changed."""

import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from . import known
from .description import Describer, Node, is_left_out, label
from .effects import Form
from .paths import Access, Path, is_a, members, package_of
from .places import Assigned, Member, Place, Whole, accessors_of
from .reach import Reach
from .targets import Target
from .verbs import Verb, words_in


class Description(NamedTuple):
    """This is the part of a snapshot that lies in one package, as it is sent to a worker."""

    entries: list[tuple[Place, Node]]
    #: These must be cleared when the state changes.
    caches: list[Path]
    #: If one of these places differs, the kernel has set up C code, and a copy would not work.
    native_flags: set[Place]
    #: If this is true and nothing differs, the statement has probably set something in C.
    may_be_hidden: bool = False
    #: Whether the statement registers something, and so must leave some difference in the package.
    registers: bool = False


class TargetSnapshot:
    """This describes a target's places by package, and holds their values by number."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.descriptions: dict[str, Description] = {}
        places, reach = _places_of(target)
        describer = Describer(target.verb, reach)
        self.values, self.watch = describer.values, describer.watch
        for place in places:
            value = (read := place.reader())()
            if isinstance(place, Member) and is_left_out(place.key, value):
                continue
            if isinstance(place, Whole):
                describer.expect_to_change(value)
            key = place.key if isinstance(place, Member) else None
            # An object that the code assigns may be another one, and not the same one changed.
            node = describer.describe(key, value, whole=not (reach and key in reach.stored))
            self._description(place.path, reach).entries.append((place, node))
            self.watch.add_reader(_stable(read, value))
        if reach:
            for holder, _ in reach.holders.values() if reach.stored or reach.computes_names else ():
                self.watch.add_size(members(holder))
        # A method that has left nothing in its library has probably changed its own object.
        if reach and target.form is not Form.CALLS_METHOD:
            if _may_be_hidden(target, reach):
                own = self._description(target.path, reach)
                self.descriptions[package_of(target.path.module)] = own._replace(may_be_hidden=True)
            elif "register" in words_in(target.name) and len(self.descriptions) < 2:
                package = next(iter(self.descriptions), package_of(target.path.module))
                only = self._description(Path(package), reach)
                self.descriptions[package] = only._replace(registers=True)
        if target.form is Form.CHANGES_RESULT:
            self.descriptions[package_of(target.path.module)] = Description([], [], set(), True)
        if target.form is Form.DERIVES and not any(
            map(_is_cells_class, itertools.chain(*self.values))
        ):
            # A class that travels tells its base of itself again, which may refuse a second time.
            self.descriptions.clear()
        self.watch.start()

    def _description(self, path: Path, reach: Reach | None) -> Description:
        if (package := package_of(path.module)) not in self.descriptions:
            caches = [c for c in reach.caches if package_of(c.module) == package] if reach else []
            flags: set[Place] = {*reach.native_flags} if reach else set()
            self.descriptions[package] = Description([], caches, flags)
        return self.descriptions[package]


def _is_cells_class(value: Any) -> bool:
    return is_a(value, type) and value.__module__ == "__main__"


def _stable(read: Callable[[], Any], value: Any) -> Callable[[], tuple[Any]]:
    """Return a reader whose result is the same object for as long as the place is unchanged."""
    if read() is value:
        return lambda: (read(),)
    return lambda: (sys.intern(label(read())),)  # A property makes a new object each time.


def _places_of(target: Target) -> tuple[list[Place], Reach | None]:
    form, path = target
    if form is Form.ASSIGNS:
        return [Assigned(path)], None
    if form is Form.CHANGES_RESULT:
        return [], None
    obj = path.follow()
    if form is Form.HOLDS:
        if isinstance(obj, type | type(sys)):
            return [Member(path, name) for name in members(obj)], None
        return [Whole(path)], None
    if accessors := accessors_of(path):
        return [accessors], None
    # Most of what a method does is to its own object, so it is not read as deeply as a setter.
    reach = Reach(Verb.OTHER if form is Form.CALLS_METHOD else target.verb, package_of(path.module))
    if form is not Form.DERIVES:
        reach.call(obj, path)
    else:
        meta = path.then(Access.ATTRIBUTE, "__class__")
        for holder, name in ((path, "__init_subclass__"), (meta, "__new__"), (meta, "__init__")):
            hook = holder.then(Access.ATTRIBUTE, name)
            reach.call(hook.follow(), hook, owner=(obj, path))
    places: list[Place] = [*map(Whole, reach.objects.values()), *reach.variables]
    places += filter(None, map(accessors_of, reach.direct_native_setters))
    return [place for place in places if place.path.module != "__main__"], reach


def _may_be_hidden(target: Target, reach: Reach) -> bool:
    if target.verb is Verb.SETS and reach.direct_native_setters:
        return not all(map(accessors_of, reach.direct_native_setters))
    if target.verb is not Verb.SETS or reach.names & known.CARRIED_NAMES:
        return False
    if reach.packages_changed - {package_of(target.path.module)} and not reach.calls_native_setter:
        return False
    return reach.calls_native_setter or (not reach.writes and "set" in words_in(target.name))
