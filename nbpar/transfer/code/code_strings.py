"""This module finds the strings in compiled code, and what the code does with each.

It follows the instructions in order, with a model of the stack. The model ignores jumps, so after a
conditional expression it may miss which function a string goes to, but it never loses a string.
"""

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from .code_names import nested

#: This stands for a part of a string that is computed, as in an f-string.
GAP = "{}"
#: This is the use of a string that is a subscript, or is compared.
KEY = "[]"

_KEY_OPERATIONS = {"BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR", "COMPARE_OP"}
_NAMED_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")


class CodeStrings(NamedTuple):
    """These are the strings of a piece of code, without its docstrings."""

    #: Each string comes with its use: the name of the function that gets it, `KEY`, or "".
    strings: tuple[tuple[str, str], ...]
    #: These are the names of the functions and methods that the code calls with arguments.
    called: frozenset[str]


@dataclass(slots=True)
class _Value:
    """This is what is known of a value on the stack: its text, or the name that it was read by."""

    text: str | None = None
    name: str = ""


@functools.lru_cache(maxsize=4096)
def strings_in(code: CodeType) -> CodeStrings:
    reader = _Reader()
    for part in nested(code):
        reader.read(part)
    return CodeStrings(tuple(reader.strings), frozenset(reader.called))


class _Reader:
    def __init__(self) -> None:
        self.strings: dict[tuple[str, str], None] = {}
        self.called: set[str] = set()
        self._stack: list[_Value] = []

    def read(self, code: CodeType) -> None:
        pending = 0
        for step in dis.get_instructions(code):
            effect = dis.stack_effect(step.opcode, step.arg, jump=False)
            if step.opname == "PRECALL":  # Python 3.11 counts a call's arguments here.
                pending = effect
            else:
                self._follow(step, effect + pending)
                pending = 0
        self._use(self._pop(len(self._stack)), "")

    def _follow(self, step: dis.Instruction, effect: int) -> None:
        name, stack = step.opname, self._stack
        if step.opcode in dis.hasconst:
            if effect == 1 and isinstance(step.argval, str):
                stack.append(_Value(step.argval))
                return
            self.strings.update(((text, ""), None) for text in _texts_in(step.argval))
            stack += [_Value() for _ in range(effect)]
        elif name.startswith(_NAMED_LOADS):
            stack += [_Value(name=str(step.argval)) for _ in range(effect)]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._use(self._pop(1), "")
            stack += [_Value(name=step.argval) for _ in range(effect + 1)]
        elif name.startswith("CALL") and "INTRINSIC" not in name:
            values = self._pop(1 - effect)
            function = next((value.name for value in values[:2] if value.name), "")
            if step.arg or "EX" in name:
                self.called.add(function)
            self._use(values, function)
            stack.append(_Value())
        elif name == "BUILD_STRING" or name == "BINARY_ADD" or _is_operator(step, "+"):
            texts = [value.text for value in self._pop(1 - effect)]
            joined = "".join(GAP if text is None else text for text in texts)
            stack.append(_Value(joined if any(texts) else None))
        elif name in _KEY_OPERATIONS or _is_operator(step, "[]"):
            self._use(self._pop(1), KEY)
            self._use(self._pop(-1 - effect), "")
        elif name.startswith("FORMAT_"):
            self._use(self._pop(1 - effect), "")
            stack.append(_Value())
        elif name == "STORE_NAME" and step.argval == "__doc__":
            self._pop(1)
        else:
            self._use(self._pop(-effect), "")
            stack += [_Value() for _ in range(effect)]

    def _pop(self, count: int) -> list[_Value]:
        first = max(0, len(self._stack) - max(0, count))
        values = self._stack[first:]
        del self._stack[first:]
        return values

    def _use(self, values: list[_Value], use: str) -> None:
        self.strings.update(((value.text, use), None) for value in values if value.text)


def _is_operator(step: dis.Instruction, symbol: str) -> bool:
    return step.opname == "BINARY_OP" and step.argrepr == symbol


def _texts_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, (tuple, frozenset)):
        for member in constant:
            yield from _texts_in(member)
