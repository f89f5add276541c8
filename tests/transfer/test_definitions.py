"""These tests check that functions, classes and variables reach workers as the notebook has them."""

import sys

import pytest


@pytest.mark.cluster_sample
@pytest.mark.smoke
def test_helpers_aliases_and_submodules_from_other_cells(nb):
    nb.run("import math as m\nimport xml.dom.minidom")
    nb.run("def helper(x): return m.floor(x)")
    nb.run("def work(x): return helper(x), xml.dom.minidom.parseString('<a/>').firstChild.tagName")
    assert nb.eval("nbpar.map(work, [1.5])") == [(1, "a")]
    nb.run("def helper(x): return m.ceil(x)")
    assert nb.eval("nbpar.map(work, [1.5])") == [(2, "a")]


KINDS = {
    "lru_cache": "@functools.lru_cache(maxsize=None)\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\nuse = lambda: (fib(60), fib.cache_info().maxsize, fib.__name__)",
    "cached method": "class A:\n  @functools.cache\n  def f(self, x): return x + K\n  @functools.cached_property\n  def p(self): return K\nuse = lambda: (A().f(1), A().p)",
    "singledispatch": "@functools.singledispatch\ndef f(x): return 'any'\n@f.register\ndef _(x: int): return f(str(x)), K\nuse = lambda: f(1)",
    "singledispatchmethod": "class A:\n  @functools.singledispatchmethod\n  def f(self, x): return 'any'\n  @f.register\n  def _(self, x: int): return K\nuse = lambda: (A().f(1), A().f(''))",
    "decorated": "def twice(f):\n  @functools.wraps(f)\n  def g(x, *, k=K): return f(f(x)) + k\n  return g\n@twice\ndef f(x): return x * 2\nuse = functools.partial(f, 1)",
    "contextmanager": "import contextlib\n@contextlib.contextmanager\ndef c(): yield K\ndef use():\n  with c() as v: return v",
    "shared closure": "def make():\n  n = 0\n  def inc():\n    nonlocal n; n += 1\n  return inc, lambda: n\ninc, get = make()\ndef use():\n  before = get(); inc(); return get() - before",
    "dataclass": "import dataclasses as dc\n@dc.dataclass(frozen=True, slots=True)\nclass P:\n  x: int = 1\n  y: list = dc.field(default_factory=list)\np = P(2)\nuse = lambda: (dc.asdict(dc.replace(p, x=3)), p == P(2))",
    "slots": "class A:\n  __slots__ = ('x', '__y')\n  def __init__(self): self.x = self.__y = K\na = A()\nuse = lambda: (a.x, a._A__y, hasattr(a, '__dict__'))",
    "named tuple": "class P(typing.NamedTuple):\n  x: int\n  def f(self): return self.x + K\np = P(1)\nuse = lambda: (p.f(), p._asdict())",
    "enum": "import enum\nclass E(enum.Enum):\n  A = (1, 2)\n  B = (1, 2)\n  def __init__(self, a, b): self.total = a + b\nclass F(enum.IntFlag):\n  X = 1; Y = 2\nboth = F.X | F.Y\nuse = lambda: (E.A.total, E.B is E.A, F.X in both)",
    "abstract base": "import abc\nclass A(abc.ABC):\n  @abc.abstractmethod\n  def f(self): ...\nclass B(A):\n  def f(self): return super().f(), K\n  @classmethod\n  def c(cls): return cls.__name__\n  @property\n  def p(self): return K\nuse = lambda: (B().f(), B.c(), B().p, list(A.__abstractmethods__))",
    "subclass registry": "seen = []\nclass A:\n  def __init_subclass__(cls, *, tag): seen.append((tag, cls.name))\nclass B(A, tag=1): name = 'b'\nuse = lambda: (B.name, seen)",
    "metaclass": "class M(type):\n  def __new__(m, n, b, d): return super().__new__(m, n, b, {**d, 'k': d['k'] * 2})\nclass A(metaclass=M): k = 2\nuse = lambda: (A.k, type(A).__name__)",
    "typing": "T, P = typing.TypeVar('T'), typing.ParamSpec('P')\nId = typing.NewType('Id', int)\nclass Box(typing.Generic[T]): pass\nclass D(typing.TypedDict): a: int\nuse = lambda: (Id(1), P.__name__, type(Box[int]()).__name__, D(a=1))",
    "singleton by name": "class S:\n  def __reduce__(self): return 'ONE'\nONE = S(); ONE.v = 4\nuse = lambda: ONE.v",
    "class in a function": "def use():\n  class Inner: v = K\n  return Inner.v",
    "setstate reads a global": "class A:\n  def __setstate__(self, s): self.v = K\na = A(); a.v = K\nuse = lambda: a.v",
    "constant slice": "def use(): return (lambda text: text[1:])('abc')[::-1]",
    "eval": "use = lambda: (eval('K + 1'), globals()['K'])",
    "stock pickle": "import pickle\nclass A: v = 1\na = A()\nuse = lambda: pickle.loads(pickle.dumps(a)).v",
    "source": "import inspect\ndef f(): return 'text'\nuse = lambda: inspect.getsource(f)",
    "standard streams": "from sys import stdout\nuse = lambda: stdout is sys.stdout",
}


if sys.version_info >= (3, 12):
    KINDS["type statement"] = (
        "type Pair = tuple[int, int]\ndef f[T](x: T) -> T: return x\nuse = lambda: (f(1), str(Pair.__value__))"
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.once
def test_each_kind_of_definition(nb, kind):
    nb.run(f"import functools, typing\nK = 5\n{KINDS[kind]}")
    assert nb.eval("%%nbpar -n 1\nuse()") == [nb.eval("use()")]


@pytest.mark.once
def test_unused_variables_are_not_touched(nb):
    nb.run(
        """
        class Trap:
            def __reduce__(self): touched.append(1); raise RuntimeError
        touched = []
        unused = f = i = real = e = Trap()
        """
    )
    cell = """
        %%nbpar
        with open(os.devnull) as f: f.read()
        for i in range(rank + 1): j = i
        try: 1 / 0
        except ZeroDivisionError as e: str(e)
        [unused for unused in "a"], (1).real
        """
    assert nb.eval(cell) == [(["a"], 1)] * 2
    assert nb.eval("touched") == []


@pytest.mark.once
def test_a_name_that_only_some_ranks_set_keeps_the_notebooks_value(nb):
    nb.run("x = 'old'\nimport threading; y = threading.Lock()")
    assert nb.eval("%%nbpar\nif rank: x = 'new'\nfor y in range(2): pass\nx, y") == [
        ("old", 1),
        ("new", 1),
    ]


@pytest.mark.once
def test_one_namespace_a_worker(nb):
    nb.run(
        """
        table = None
        def initializer():
            global table, calls
            table, calls = {"pid": os.getpid()}, globals().get("calls", 0) + 1
        class Item:
            def read(self): return table["pid"] == os.getpid(), calls
        def task(item):
            if table is None: initializer()
            return item.read()
        """
    )
    reply = nb.run("set(nbpar.map(task, (Item() for _ in range(200))))")
    assert (reply.result, reply.stderr) == ({(True, 1)}, "")


@pytest.mark.once
def test_results_use_the_notebooks_own_classes_and_leave_them_alone(nb):
    nb.run("K = 1\nMISSING = object()\nclass A:\n  def k(self): return K\nmethod = A.k")
    nb.run(
        "def make(_):\n  A.mark = 1\n  return A(), make, MISSING\n[(a, f, m)] = nbpar.map(make, [0])\nK = 2"
    )
    assert nb.eval(
        "isinstance(a, A), a.k(), A.k is method, hasattr(A, 'mark'), f is make, m is MISSING"
    ) == (True, 2, True, False, True, True)


@pytest.mark.once
def test_definitions_made_in_a_worker_come_back_whole(nb):
    nb.run("class Base: pass\nk = 'mine'")
    nb.run("%%nbpar --out obj\nk = rank\nclass Made(Base):\n  def k(self): return k\nobj = Made()")
    assert nb.eval("[(o.k(), isinstance(o, Base)) for o in obj], k") == (
        [(0, True), (1, True)],
        "mine",
    )
    assert nb.eval("nbpar.map(lambda o: o.k(), obj)") == [0, 1]
