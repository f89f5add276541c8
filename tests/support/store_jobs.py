"""These are pairs of different jobs that a store must tell apart, for a script to compare."""

#: Each pair of expressions gives two values that are different as a function's data or as items.
PREAMBLE = """
import abc, cmath, collections, dataclasses, decimal, functools, math, operator, os, random, re
import sys, types, xml.dom.minidom, xml.etree.ElementTree
import numpy as np

def made(source, **scope):
    exec(source, scope)
    return scope["f"]

def in_main(source):
    exec(source, globals(), found := {})
    return found["f"]

def module(**attributes):
    vars(built := types.ModuleType("config")).update(attributes)
    return built

def patched(step):
    @functools.wraps(os.path.basename)
    def basename(path): return step
    return basename

def family(name):
    parent = types.SimpleNamespace(name=name, padding=list(range(50)))
    parent.children = [types.SimpleNamespace(parent=parent, data=list(range(50))) for _ in "ab"]
    return parent.children

def cousins(chosen):
    families = family("a"), family("b")
    return families[0][0], families[1][0], families[chosen][1]

class Tags(set): pass
class Grid(np.ndarray): pass
class Singleton:
    def __init__(self, value): self.value = value
    def __reduce__(self): return "SINGLETON"
class Rebuilt:
    def __init__(self, maker): self.maker = maker
    def __reduce__(self): return self.maker, ()
CACHED = "class f:\\n  @functools.cache\\n  def __getitem__(self, i): return {}"
"""

PLAIN = [
    ("math.sqrt", "cmath.sqrt"),
    ("math.sqrt", "np.sqrt"),
    ("pow", "math.pow"),
    ("abs", "operator.abs"),
    ("np.sqrt", "np.emath.sqrt"),
    ("np.random.rand", "np.random.randn"),
    ("np.multiply", "np.char.multiply"),
    ("np.power", "np.emath.power"),
    ("np.partition", "np.char.partition"),
    ("np.add.reduce", "np.multiply.reduce"),
    ("np.frompyfunc(lambda x: 1, 1, 1)", "np.frompyfunc(lambda x: 2, 1, 1)"),
    ("np.vectorize(math.sqrt)", "np.vectorize(cmath.sqrt)"),
    ("functools.partial(math.log, 2)", "functools.partial(cmath.log, 2)"),
    ("functools.cache(math.exp)", "functools.cache(cmath.exp)"),
    ("math", "cmath"),
    ("str.upper", "bytes.upper"),
    ("'a'.join", "'b'.join"),
    ("re.compile('a').match", "re.compile('a').search"),
    ("operator.methodcaller('split', maxsplit=1)", "operator.methodcaller('rsplit', maxsplit=1)"),
    ("xml.dom.minidom.Element", "xml.etree.ElementTree.Element"),
    ("made('f = lambda x: x + 1')", "made('f = lambda x: x + 2')"),
    ("made('f = lambda x: x + K', K=1)", "made('f = lambda x: x + K', K=2)"),
    (
        "[made('f = lambda: K', K=k, __name__='__main__') for k in (1, 2)]",
        "[made('f = lambda: K', K=k, __name__='__main__') for k in (1, 3)]",
    ),
    ("made('f = lambda: __k', __k=1)", "made('f = lambda: __k', __k=2)"),
    ("patched(1)", "patched(2)"),
    ("module(K=1)", "module(K=2)"),
    ("in_main(CACHED.format(1))", "in_main(CACHED.format(2))"),
    ("in_main('class f: __call__ = math.sin')", "in_main('class f: __call__ = math.cos')"),
    ("in_main('class f: _scale_ = 1')", "in_main('class f: _scale_ = 2')"),
    ("in_main('class f: pass')", "in_main('class f(metaclass=abc.ABCMeta): pass')"),
    ("types.new_class('P', exec_body=lambda d: d.update(k=1))", "types.new_class('P')"),
    (
        "dataclasses.make_dataclass('P', [('x', int, 1)])",
        "dataclasses.make_dataclass('P', [('x', int, 2)])",
    ),
    ("Singleton(1)", "Singleton(2)"),
    ("Rebuilt(lambda: 1)", "Rebuilt(lambda: 2)"),
    ("{1}", "frozenset({1})"),
    ("{1}", "Tags({1})"),
    ("random.Random(0)", "np.random.default_rng(0)"),
    ("np.random.default_rng(0)", "np.random.Generator(np.random.MT19937(0))"),
    ("np.eye(2)", "np.eye(2).view(Grid)"),
    ("np.ma.array([1], mask=True, fill_value=0)", "np.ma.array([1], mask=True, fill_value=9)"),
    ("cousins(0)", "cousins(1)"),
    ("'a' * 10**4", "'a' * 10**4 + 'b'"),
]

LIBRARIES_PREAMBLE = """
import pandas as pd, scipy.special, scipy.stats, sklearn.preprocessing, sympy
import torch, torch.ao.nn.quantized
torch.manual_seed(0)
x = sympy.Symbol("x")
def with_attrs(frame, **attrs):
    frame.attrs.update(attrs)
    return frame
"""

LIBRARIES = [
    ("np.log1p", "scipy.special.log1p"),
    ("np.exp2", "scipy.special.exp2"),
    ("scipy.stats.norm(0, 1)", "scipy.stats.norm(0, 2)"),
    ("torch.sqrt", "math.sqrt"),
    ("torch.nn.Linear", "torch.ao.nn.quantized.Linear"),
    ("torch.no_grad()(lambda: 1)", "torch.enable_grad()(lambda: 1)"),
    ("torch.ones(2)", "torch.ones(2, requires_grad=True)"),
    ("torch.ones(2, device='meta')", "torch.ones(3, device='meta')"),
    ("torch.nn.Linear(2, 2)", "torch.nn.Linear(2, 2)"),
    ("sympy.lambdify(x, x**2)", "sympy.lambdify(x, x**3)"),
    ("sympy.lambdify(x, sympy.sqrt(x), 'math')", "sympy.lambdify(x, sympy.sqrt(x), 'numpy')"),
    ("sympy.sin(x)", "sympy.Function('sin')(x)"),
    ("sklearn.preprocessing.Normalizer().transform", "sklearn.preprocessing.Binarizer().transform"),
    ("pd.Series([1], dtype='Int8')", "pd.Series([1], dtype='Int64')"),
    ("pd.Series(['a'], dtype='string')", "pd.Series(['a'], dtype=object)"),
    ("with_attrs(pd.DataFrame(), unit='m')", "with_attrs(pd.DataFrame(), unit='s')"),
    ("pd.date_range('2020', periods=1, freq='D')", "pd.date_range('2020', periods=1, freq='h')"),
]

#: This prints the digests of each value, as a function's data and as an item.
DIGESTS = """
import json
from nbpar.store.digests import Digester
from nbpar.store.fingerprint import CallFingerprint

def digests(expression):
    value = eval(expression)
    return CallFingerprint(functools.partial(print, value), None).fingerprint, Digester(split=False).key(value).hex()

print(json.dumps([list(map(digests, pair)) for pair in PAIRS]))
"""
