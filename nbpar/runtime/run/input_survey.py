"""These functions look at an iterator without advancing it, to find how it may be read."""

import collections
import dis
import gc
import io
import itertools
import mmap
import os
import queue
import socket
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

from nbpar.transfer.code.code_names import imports_in, is_users_file, is_users_module, names_in
from nbpar.transfer.objects.type_checks import ATOMS, loaded_classes
from nbpar.transfer.reducers.rng import is_generator

_CONTAINERS: tuple[Any, ...] = (
    [],
    (),
    range(0),
    range(1 << 64),
    "",
    "é",
    b"",
    set[int](),
    {},
    {}.values(),
    {}.items(),
)
_CONTAINER_TYPES = set(map(type, _CONTAINERS))
#: These iterators hand out what is already in memory.
_SOURCES = {type(iter(container)) for container in _CONTAINERS} | {
    type(reversed(list[int]())),
    type(iter(collections.deque[int]())),
    itertools.repeat,
    itertools.count,
    itertools.product,
    itertools.combinations,
    itertools.combinations_with_replacement,
    itertools.permutations,
}
#: These iterators only pass on what others give them.
_WRAPPERS = {zip, enumerate, itertools.islice, itertools.cycle, itertools.zip_longest}
#: Instructions whose names start like this can neither call anything nor change an object.
_PASSIVE_INSTRUCTIONS = (
    *("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST", "LOAD_SMALL_INT", "STORE_FAST"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "UNPACK_SEQUENCE"),
    *("FOR_ITER", "GET_ITER", "END_FOR", "JUMP", "POP_", "YIELD_VALUE", "RESUME", "RETURN_"),
    *("GEN_START", "COPY_FREE_VARS", "CALL_INTRINSIC_1", "RERAISE", "NOP", "NOT_TAKEN"),
)

#: Code that has one of these names may wait for something outside itself.
_WAITING_NAMES = {"sleep", "wait", "acquire", "recv", "accept", "select", "poll", "input"}
#: These packages have objects or settings that belong to one thread. Our own runs draw in the cell's.
_THREAD_BOUND = {
    *("sqlite3", "sqlalchemy", "django", "asyncio", "greenlet", "tkinter", "signal"),
    *("torch", "sklearn", "jax", "tensorflow", "nbpar"),
}
#: Code with one of these names uses a stream or a position that the caller's code may use too.
_SHARED_STATE_NAMES = {"random", "seed", "seek"}
#: These packages only show output, so what their objects hold says nothing about an input.
_OUTPUT = {"logging", "ipykernel", "IPython", "ipywidgets"}
_REENTRANT_LOCK = type(threading.RLock())
#: A survey looks at this many objects, and at this many of the parts of each.
_MOST_OBJECTS, _MOST_PARTS = 2000, 60


def runs_no_code(iterator: Any) -> bool:
    """Return whether advancing an iterator surely changes nothing but the iterator itself."""
    kind = type(iterator)
    if kind is GeneratorType and _package_of(iterator) == "tqdm":
        source = getattr(iterator.gi_frame.f_locals.get("self"), "iterable", None)
        return type(source) in _CONTAINER_TYPES or runs_no_code(source)
    if kind in _WRAPPERS or (kind is GeneratorType and _is_passive_loop(iterator)):
        return all(map(runs_no_code, inner_iterators(iterator)))
    if kind.__module__ == "builtins" and kind.__name__ == "iterator":
        # This kind indexes the one object that it holds.
        arrays = loaded_classes("numpy", "ndarray")
        return all(type(part) in arrays for part in gc.get_referents(iterator))
    return kind in _SOURCES


def inner_iterators(iterator: Any) -> list[Any]:
    """Return the iterators that a generator, or a wrapper such as `zip`, may read from."""
    if type(iterator) is GeneratorType:
        held = _held_by(iterator)
    elif type(iterator) in _SOURCES:
        held = []
    else:
        groups = (part if type(part) is tuple else (part,) for part in gc.get_referents(iterator))
        held = list(itertools.chain.from_iterable(groups))
    return [part for part in held if issubclass(type(part), Iterator)]


def _is_passive_loop(generator: Any) -> bool:
    """Return whether all that a generator has left to run is one loop that only yields."""
    steps = list(dis.get_instructions(generator.gi_code))
    loops = [step.offset for step in steps if step.opname == "FOR_ITER"]
    if len(loops) != 1 or not (frame := generator.gi_frame):
        return False
    if frame.f_lasti < loops[0]:
        # Only a generator expression shows what it will loop over before it has begun.
        source = frame.f_locals.get(".0")
        if not (type(source) in _CONTAINER_TYPES or issubclass(type(source), Iterator)):
            return False
    else:
        steps = [step for step in steps if step.offset >= loops[0]]
    jumps = (step.argval for step in steps if step.opname.startswith(("JUMP", "POP_JUMP")))
    stays = all(target >= loops[0] for target in jumps)
    return stays and all(step.opname.startswith(_PASSIVE_INSTRUCTIONS) for step in steps)


def _held_by(generator: Any) -> list[Any]:
    """Return a generator's variables, and the iterators of the loops that it is in."""
    if not (frame := generator.gi_frame):
        return []
    # Python 3.10 keeps these in the frame object, and later versions in the generator.
    held = gc.get_referents(generator, frame)
    scopes = id(frame), id(frame.f_globals), id(frame.f_builtins)
    return [part for part in held if id(part) not in scopes and type(part) is not CodeType]


def needs_own_thread(iterator: Any) -> bool:
    """Return whether an iterator may wait, and may safely run beside the caller's own code.

    A queue or a pipe is made for use by two threads, and without a second one it may never get an
    item. Code that only sleeps will go on in any case, so it moves only if it uses no library.
    """
    seen = {id(iterator): iterator}
    found, packages = [iterator], set[str]()
    has_channel = has_waiting_code = False
    for obj in itertools.islice(found, _MOST_OBJECTS):
        if _is_channel(obj):
            has_channel = True
            continue
        if _must_stay(obj):
            return False
        if (package := _package_of(obj)) in _OUTPUT:
            continue
        packages.add(package)
        if type(obj) is CodeType:
            packages.update(name.partition(".")[0] for name in imports_in(obj, None))
            has_waiting_code |= not _WAITING_NAMES.isdisjoint(names_in(obj).mentioned)
        for part in _parts(obj):
            if type(part) not in ATOMS and id(part) not in seen:
                found.append(seen.setdefault(id(part), part))
    if packages & _THREAD_BOUND:
        return False
    is_plain = len(found) <= _MOST_OBJECTS and all(
        package in sys.stdlib_module_names or is_users_module(package) for package in packages
    )
    return has_channel or (has_waiting_code and is_plain)


def _must_stay(obj: Any) -> bool:
    """Return whether an object belongs to one thread, or has a position that two would spoil."""
    kind = type(obj)
    if kind is CodeType:
        return not _SHARED_STATE_NAMES.isdisjoint(names_in(obj).mentioned)
    if kind is io.FileIO:
        return not obj.closed and obj.readable()
    in_memory = io.BytesIO, io.StringIO, mmap.mmap
    return issubclass(kind, (threading.local, _REENTRANT_LOCK, *in_memory)) or is_generator(kind)


def _package_of(obj: Any) -> str:
    kind = type(obj)
    if kind is ModuleType:
        home = vars(obj).get("__name__")
    elif kind is GeneratorType and obj.gi_frame:
        home = obj.gi_frame.f_globals.get("__name__")
    else:
        home = (obj if kind is FunctionType or issubclass(kind, type) else kind).__module__
    return str(home or "builtins").partition(".")[0]


def _is_channel(obj: Any) -> bool:
    """Return whether an object is one through which other threads or processes send."""
    kind = type(obj)
    if kind is io.FileIO:
        return not obj.closed and obj.readable() and not obj.seekable()
    queues = loaded_classes("multiprocessing.queues", "Queue", "SimpleQueue")
    pipes = loaded_classes("multiprocessing.connection", "Connection", "PipeConnection")
    in_threads = queue.Queue, queue.SimpleQueue, threading.Condition
    return obj is os.read or issubclass(kind, (*in_threads, socket.socket, *queues, *pipes))


def _parts(obj: Any) -> list[Any]:
    """Return what an object holds. The user's code also holds the globals that it names."""
    kind = type(obj)
    if kind is ModuleType:
        return []
    if issubclass(kind, type):
        return [*vars(obj).values(), *obj.__bases__] if is_users_module(obj.__module__) else []
    if kind is FunctionType:
        return [obj.__closure__, obj.__defaults__, *_named_by(obj.__code__, obj.__globals__)]
    if kind in (list, tuple, set, dict):
        return list(itertools.islice(obj.values() if kind is dict else obj, _MOST_PARTS))
    if kind is GeneratorType and obj.gi_frame:
        return [*_held_by(obj), *_named_by(obj.gi_code, obj.gi_frame.f_globals)]
    return [part for part in gc.get_referents(obj)[:_MOST_PARTS] if type(part) is not CodeType]


def _named_by(code: CodeType, scope: dict[str, Any]) -> list[Any]:
    if not is_users_file(code.co_filename):
        return []
    names = names_in(code)
    values = [scope[name] for name in names.reads if name in scope]
    modules = [vars(value) for value in values if type(value) is ModuleType]
    return [code, *values, *(m[name] for m in modules for name in names.mentioned & m.keys())]
