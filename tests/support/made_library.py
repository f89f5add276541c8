"""This is the source of a small installed library, of which nbpar knows nothing."""

import itertools

SOURCE = """
import contextlib, contextvars, functools, os, textwrap, threading

LIMIT = 1
PATHS = ["default"]
_REGISTRY = {"builtin": len}
_OPTIONS = {"display": {"width": 80}}
_mode = "slow"
_local = threading.local()
_variable = contextvars.ContextVar("variable", default=0)
_sink = None


class Context:
    def __init__(self):
        self._bits = 8

    @property
    def digits(self):
        return self._bits // 4

    @digits.setter
    def digits(self, value):
        self._bits = value * 4

    @contextlib.contextmanager
    def wider(self, bits):
        before, self._bits = self._bits, bits
        yield
        self._bits = before


context = Context()


class Encoder:
    def encode(self):
        return "stock"


class Plugin:
    known = {}

    def __init_subclass__(cls):
        Plugin.known[cls.__name__] = cls


class Engine:
    _instance = None

    def __new__(cls, name):
        if cls._instance is None:
            cls._instance = super().__new__(cls)
            cls._instance.name = name
        return cls._instance


def set_mode(mode):
    global _mode
    with open("calls", "a") as calls:
        print(os.getpid(), file=calls)
    _mode = mode
    describe.cache_clear()


@functools.cache
def describe():
    return _mode


def set_option(group, name, value):
    _group(group)[name] = value


def _group(name):
    return _OPTIONS[name]


def register(name, value=None):
    if value is None:
        return functools.partial(register, name)
    _REGISTRY[name] = value
    return value


def unregister(name):
    del _REGISTRY[name]


def use_language(name):
    _local.language = name


def set_depth(depth):
    _variable.set(depth)


def _closure():
    level = 0

    def set_level(value):
        nonlocal level
        level = value

    return set_level, lambda: level


set_level, level = _closure()


def set_sink(sink):
    global _sink
    _sink = sink


class _Hooks:
    def __init__(self):
        self.table = {}

    def add(self, name):
        self.table[name] = True


_add_hook = _Hooks().add


def install_hooks():
    _add_hook("standard")


@functools.singledispatch
def _show(value):
    return "plain"


_HIDDEN = (_show,)


def register_hidden(kind, function):
    _HIDDEN[0].register(kind, function)


class _Skip:
    pass


SKIP, UNSET = _Skip(), object()


class Clock:
    def start(self):
        textwrap.FROZEN = self.hour

    def stop(self):
        del textwrap.FROZEN

    def use(self):
        global LIMIT
        LIMIT = self.hour


class _Writer:
    formats = {}

    @classmethod
    def add_format(cls, name):
        cls.formats[name] = True


class Document:
    def __init__(self):
        self._writer = _Writer()

    @property
    def writer(self):
        return self._writer

    def register_format(self, name):
        self.writer.add_format(name)

    def register_author(self, name):
        self.author = name


#: These two keys look alike.
BY_FUNCTION = {(lambda: 1): "one", (lambda: 2): "two"}


def current():
    return context


def reconfigure(sink):
    global _sink
    _sink = sink


class _LazySettings:
    chosen = None

    def configure(self, **chosen):
        self.chosen = chosen

    def __hash__(self):
        return hash(str(self.chosen))

    def __repr__(self):
        return f"<settings {self.chosen}>"

    def __reduce__(self):
        return dict, (self.chosen or {},)


settings = _LazySettings()
_HELD_SETTINGS = (settings,)


def turbo():
    Encoder.fast = True


def save(path):
    open(path, "w").close()


def state():
    return dict(
        limit=LIMIT,
        hooks=_add_hook.__self__.table,
        paths=PATHS,
        registry={name: value("abc") for name, value in _REGISTRY.items()},
        options=_OPTIONS,
        mode=describe(),
        language=getattr(_local, "language", None),
        depth=_variable.get(),
        level=level(),
        bits=context._bits,
        encoded=Encoder().encode(),
        fast=hasattr(Encoder, "fast"),
        frozen=getattr(textwrap, "FROZEN", None),
        chosen=_HELD_SETTINGS[0].chosen or {},
        formats=_Writer.formats,
        by_function={key(): value for key, value in BY_FUNCTION.items()},
        plugins=sorted(Plugin.known),
    )
"""

_numbers = itertools.count()


def install(kernel, folder, source=SOURCE, alias="lib"):
    """Install a library in the folder, import it in the kernel as ``alias``, and return its name."""
    site, name = folder / "site-packages", f"made_library_{next(_numbers)}"
    site.mkdir(exist_ok=True)
    (site / f"{name}.py").write_text(source)
    kernel.run(
        f"""
        import importlib, sys
        if {str(site)!r} not in sys.path: sys.path.append({str(site)!r})
        importlib.invalidate_caches()
        import {name} as {alias}
        """
    )
    return name
