"""This module gives a worker's code a `hash` function that returns the notebook's values.

It travels as a global named ``hash``, and only with code that reads that name. It computes SipHash
in Python with the notebook's secret, which takes about 15 microseconds for a new short string.
"""

import functools
import struct
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nbpar.adapters.hash_secret import hash_secret
from nbpar.errors import warn

_MASK = (1 << 64) - 1
#: By algorithm, these are SipHash's rounds for each word of the data, and at the end.
_ROUNDS = {"siphash13": (1, 3), "siphash24": (2, 4)}
_SAMPLE = "a sample of text"
#: The hashes of strings up to this length are remembered.
_SHORT = 100
#: A `__hash__` method is looked for in this many of the calling frames.
_CALLERS = 3
_ORDER = "le" if sys.byteorder == "little" else "be"


class NotebookHash(NamedTuple):
    """This is `hash` as one process computes it. In that process, it unpickles as the builtin."""

    #: This is None if the process's hashes cannot be computed elsewhere.
    secret: tuple[int, int] | None
    of_sample: int
    of_none: int

    def __reduce__(self) -> Any:
        return _rebuild, tuple(self)

    def __call__(self, value: Any, /) -> int:
        if type(value) is int:
            return hash(value)
        # Sets and dicts here need `__hash__` to agree with this process's strings.
        if _serves_a_container(sys._getframe(1)):
            return hash(value)
        return self._compute(value)

    def _compute(self, value: Any) -> int:
        method: object = type(value).__hash__
        if method is str.__hash__ or method is bytes.__hash__:
            if self.secret is None:
                _warn_once()
                return hash(value)
            is_short = len(value) <= _SHORT and type(value) is str
            return (_remembered_hash if is_short else _text_hash)(self.secret, value)
        if method is tuple.__hash__ or method is frozenset.__hash__:
            kind = tuple if method is tuple.__hash__ else frozenset
            return hash(kind([_WithHash(self._compute(member)) for member in value]))
        return self.of_none if value is None else hash(value)


class _WithHash:
    """This stands for a member of a tuple or frozenset, whose hash depends only on its members'."""

    __slots__ = ("_hash",)

    def __init__(self, value: int) -> None:
        self._hash = value

    def __hash__(self) -> int:
        return self._hash


@functools.cache
def own_hash() -> NotebookHash:
    secret = hash_secret() if sys.hash_info.algorithm in _ROUNDS else None
    if secret and not all(_text_hash(secret, text) == hash(text) for text in ("a", _SAMPLE)):
        secret = None
    return NotebookHash(secret, hash(_SAMPLE), hash(None))


def _rebuild(secret: tuple[int, int] | None, of_sample: int, of_none: int) -> object:
    return hash if hash(_SAMPLE) == of_sample else NotebookHash(secret, of_sample, of_none)


@functools.cache
def _warn_once() -> None:
    warn(
        "hash() of a string differs between the notebook and its workers. "
        "Use zlib.crc32(text.encode()), or start Python with PYTHONHASHSEED=0."
    )


def _serves_a_container(frame: FrameType | None) -> bool:
    """Return whether the frame is in a `__hash__` method that `NotebookHash` did not call."""
    for _ in range(_CALLERS):
        if frame is None or frame.f_globals is globals():
            break
        if _is_hash_method(frame.f_code, frame):
            caller = frame.f_back
            return caller is None or caller.f_globals is not globals()
        frame = frame.f_back
    return False


def _is_hash_method(code: CodeType, frame: FrameType) -> bool:
    if code.co_name != "<lambda>" or code.co_argcount != 1:
        return code.co_name == "__hash__"
    method = type(frame.f_locals.get(code.co_varnames[0])).__hash__
    return getattr(method, "__code__", None) is code


def _text_hash(secret: tuple[int, int], text: str | bytes) -> int:
    if isinstance(text, str):
        # Python hashes a string's storage, which has 1, 2 or 4 bytes for each character.
        widest = 0 if text.isascii() else ord(max(text))
        codec = "latin-1" if widest < 1 << 8 else f"utf-{16 if widest < 1 << 16 else 32}-{_ORDER}"
        text = str.encode(text, codec, "surrogatepass")
    if not text:
        return 0
    bits = sys.hash_info.width
    value = (_siphash(secret, text) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
    return -2 if value == -1 else value


_remembered_hash = functools.lru_cache(maxsize=1 << 16)(_text_hash)


def _siphash(secret: tuple[int, int], data: bytes) -> int:
    per_word, at_end = _ROUNDS[sys.hash_info.algorithm]
    a, b = secret[0] ^ 0x736F6D6570736575, secret[1] ^ 0x646F72616E646F6D
    c, d = secret[0] ^ 0x6C7967656E657261, secret[1] ^ 0x7465646279746573
    padded = data + bytes(7 - len(data) % 8) + bytes([len(data) & 0xFF])
    for word in (*struct.unpack(f"<{len(padded) // 8}Q", padded), None):
        if word is None:
            c ^= 0xFF
        else:
            d ^= word
        for _ in range(at_end if word is None else per_word):
            a = (a + b) & _MASK
            c = (c + d) & _MASK
            b = (b << 13 | b >> 51) & _MASK ^ a
            d = (d << 16 | d >> 48) & _MASK ^ c
            a = ((a << 32 | a >> 32) + d) & _MASK
            c = (c + b) & _MASK
            b = (b << 17 | b >> 47) & _MASK ^ c
            d = (d << 21 | d >> 43) & _MASK ^ a
            c = (c << 32 | c >> 32) & _MASK
        a ^= word or 0
    return a ^ b ^ c ^ d
