"""This module compares a worker's library state with a description, and plans the edits."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .description import Node, kind_label, label, labelled
from .paths import MISSING, SEQUENCES, Access, is_a, members
from .places import Member, Place, Undo, Whole, replace_member

#: By number, these are the key and the value that the kernel has.
Values = dict[int, tuple[Any, Any]]
Edit = Callable[[Values], Undo]


class EditPlan:
    """This collects the edits that would make this process's state equal to the kernel's.

    A container or instance that both processes have is edited in place, since the library may hold
    it under several names. Anything else that differs is replaced by the kernel's value.
    """

    def __init__(self) -> None:
        self.edits: list[Edit] = []
        #: These are the values that the edits need from the kernel.
        self.needed: list[Node] = []
        #: By number, these are this process's objects that stand for the kernel's.
        self._own: dict[int, Any] = {}

    def add(self, place: Place, node: Node) -> bool:
        """Compare one place, and return whether it differs."""
        before = len(self.edits)
        try:
            value = place.reader()()
        except (AttributeError, LookupError, TypeError, ValueError):
            if all(step is Access.ATTRIBUTE for step, _ in place.path.steps):
                raise
            return False  # It is inside a value that this process is about to get as a whole.
        if isinstance(place, Member | Whole):
            is_same = self._edit_in_place(node, value)
        else:  # A setter may do more than store the value, so it gets a whole new one.
            is_same = _matches(node._replace(exact=True), value)
        # If an object is of another kind altogether, the variable that holds it is replaced.
        if not is_same and (not isinstance(place, Whole) or is_a(value, dict, *SEQUENCES)):
            get = self._value_of(node)
            self.edits.append(lambda values: place.write(get(values)))
        return len(self.edits) > before

    def _value_of(self, node: Node) -> Callable[[Values], Any]:
        if node.same_as in self._own:
            own = self._own[node.same_as]
            return lambda _: own
        self.needed.append(node)
        return lambda values: values[node.number][1]

    def _edit_in_place(self, node: Node, value: Any) -> bool:
        """Plan the edits inside a value. Return False if it must be replaced instead."""
        if node.same_as is not None:
            return self._own.get(node.same_as, value) is value and kind_label(value) == node.label
        if node.parts is None:
            return label(value) == node.label
        if kind_label(value) != node.label:
            return False
        if isinstance(node.parts, list):
            self._own[node.number] = value
            self._edit_elements(node.parts, value, exact=node.exact)
            return True
        held = dict(members(value))
        if any(label(held.get(name, MISSING)) != wanted for name, wanted in node.identity):
            return False
        self._own[node.number] = value
        keys = labelled(held)
        for name, part in node.parts.items():
            if name not in keys or not self._edit_in_place(part, held[keys[name]]):
                self.needed.append(part)  # Its key is needed even if its value is at hand.
                self.edits.append(functools.partial(_put, value, part.number, self._value_of(part)))
        for name in keys.keys() - node.parts.keys() if node.exact else ():
            self.edits.append(functools.partial(_drop, value, keys[name]))
        return True

    def _edit_elements(self, nodes: list[Node], container: Any, *, exact: bool) -> None:
        own = list(container)
        exact |= len(own) == len(nodes) and not is_a(container, set)  # Each position has a meaning.
        unused: dict[str, list[int]] = defaultdict(list)
        for at, element in enumerate(own):
            for name in {label(element), kind_label(element)}:
                unused[name].append(at)
        taken: dict[int, None] = {}
        sources: list[Callable[[Values], Any]] = []
        for node in nodes:
            free = [at for at in unused[node.label] if at not in taken]
            free = next(([at] for at in free if _matches(node, own[at])), free)
            if (
                found := next((at for at in free if self._edit_in_place(node, own[at])), None)
            ) is None:
                sources.append(self._value_of(node))
            else:
                taken[found] = None
                sources.append(functools.partial(_element, own, found))
        extra = [element for at, element in enumerate(own) if at not in taken]
        is_reordered = exact and not is_a(container, set) and list(taken) != sorted(taken)
        if len(taken) < len(nodes) or (exact and extra) or is_reordered:
            kept = [] if exact else extra
            self.edits.append(
                lambda values: _refill(container, [*(get(values) for get in sources), *kept])
            )


def _matches(node: Node, value: Any) -> bool:
    trial = EditPlan()
    return trial._edit_in_place(node, value) and not trial.edits


def _element(elements: list[Any], at: int, _: Values) -> Any:
    return elements[at]


def _put(holder: Any, number: int, get: Callable[[Values], Any], values: Values) -> Undo:
    return replace_member(holder, values[number][0], get(values))


def _drop(holder: Any, key: Any, _: Values) -> Undo:
    return replace_member(holder, key, MISSING)


def _refill(container: Any, elements: list[Any]) -> Undo:
    old = list(container)
    container.clear()
    (container.update if is_a(container, set) else container.extend)(elements)

    def undo() -> None:
        given = set(map(id, elements))
        # What the library has added since then, as it imported more of itself, must stay.
        _refill(container, old + [element for element in container if id(element) not in given])

    return undo
