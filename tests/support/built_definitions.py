"""This module has definitions that cannot be copied attribute by attribute, as notebook cells.

Each cell defines `work`, which takes a small integer. The key's first word is the library it needs.
"""

#: The tests save this as `site-packages/tinylib.py`. It stands for a library that nbpar never met.
LIBRARY = """
import copyreg, functools, threading

REGISTRY, TABLES = {}, set()

class Field:
    def __init__(self, default=None):
        self.default, self.lock = default, threading.Lock()

class ModelMeta(type):
    def __init__(cls, name, bases, members):
        cls.fields = {n: f for n, f in members.items() if isinstance(f, Field)}
        if table := members.get("table"):
            if table in TABLES:
                raise ValueError(f"the table {table} already exists")
            TABLES.add(table)

class Model(metaclass=ModelMeta):
    def values(self):
        return {name: field.default for name, field in self.fields.items()}

class Plugin:
    def __init_subclass__(cls, tag=None):
        REGISTRY[tag or cls.name] = cls

class Strict:
    def __init_subclass__(cls):
        if "run" not in vars(cls):
            raise TypeError("it has no run method")

class Compiled:
    def __init__(self, function, scale=1):
        self.function, self.scale, self.lock = function, scale, threading.Lock()
    def __call__(self, *args):
        return self.function(*args) * self.scale

def compiled(scale):
    return lambda function: Compiled(function, scale)

def locked(function):
    lock = threading.RLock()
    @functools.wraps(function)
    def wrapper(*args):
        with lock:
            return function(*args)
    return wrapper

class Created(type):
    pass

def create(name, members):
    globals()[name] = Created(name, (list,), {**members, "members": members})
    return globals()[name]

copyreg.pickle(Created, lambda kind: (create, (kind.__name__, kind.members)))

class Shelf:
    def __init__(self, path, mode="a"):
        self.path, self.mode, self.file = path, mode, open(path, mode)
    def __getitem__(self, at):
        self.file.seek(at)
        return self.file.read(1)
    def close(self):
        self.file.close()
    __exit__ = __del__ = lambda self, *_: self.close()
"""

CELLS = {
    "ctypes structures": """
        class Point(ctypes.Structure):
            _fields_ = [("x", ctypes.c_int), ("ys", ctypes.c_double * 2)]
            def total(self): return self.x + K
        class Node(ctypes.Structure): pass
        Node._fields_ = [("at", Point), ("next", ctypes.POINTER(Node))]
        origin = Point(7)
        def work(n): return Node(Point(n)).at.total(), ctypes.sizeof(Node), origin.x
        """,
    "tinylib metaclass": """
        def double(n): return 2 * n if Row else 0
        class Row(tinylib.Model):
            size = tinylib.Field(K)
            twice = tinylib.Field(double)
            class Options: pass
            def __init__(self): super().__init__()
        Row.limit = 3
        Row.extra = lambda self: K
        options = Row.Options()
        def work(n):
            row = Row()
            return row.values()["twice"](n), row.size.default, row.limit, row.extra(), type(options) is Row.Options
        """,
    "tinylib class that registers once": """
        class Row(tinylib.Model):
            table = "rows"
            size = tinylib.Field(1)
        def work(n): return Row().values()
        """,
    "tinylib class in a function": """
        def make(k):
            class Row(tinylib.Model):
                size = tinylib.Field(k)
                def add(self, n): return n + k + K
            return Row
        def make_bare(k):
            class Row(tinylib.Model): size = tinylib.Field(k)
            return Row
        made = [make(2)]
        Bare = make_bare(3)
        def work(n): return made[0]().add(n), made[0]().values(), made[0].__qualname__, Bare().values()
        """,
    "tinylib class whose base was redefined": """
        class Base(tinylib.Model):
            def version(self): return 1
        class Row(Base):
            size = tinylib.Field(1)
            model = None
            @classmethod
            def load(cls): cls.model = pathlib.PurePosixPath("loaded")
        class Base(tinylib.Model):
            def version(self): return 2
        Row.load()
        Picked = max([Row], key=id)
        def work(n): return Picked().version(), str(Row.model)
        """,
    "tinylib subclass hooks": """
        class A(tinylib.Plugin, tag="a"): pass
        class B(tinylib.Plugin): name = "b"
        class C(tinylib.Strict):
            def run(self): return K
        def work(n): return tinylib.REGISTRY["a"] is A, tinylib.REGISTRY["b"] is B, C().run()
        """,
    "tinylib wrappers": """
        @tinylib.compiled(scale=2)
        def power(n, step=K): return 1 if n == 0 else power(n - 1) + step
        class Counter:
            @tinylib.locked
            def count(self, n): return n + K
        def plain(n): return n + 1
        fast = tinylib.Compiled(plain, 3)
        def again(n): return n + 2
        again = tinylib.locked(again)
        K = 6
        def work(n): return power(n), Counter().count(n), fast(n), again(n)
        """,
    "tinylib metaclass with a reducer": """
        tinylib.create("Individual", {"weight": K})
        one = tinylib.Individual([1])
        def work(n): return tinylib.Individual.weight, type(one) is tinylib.Individual
        """,
    "tinylib archive": """
        pathlib.Path("letters").write_text("abcd")
        shelf = tinylib.Shelf("letters", "r")
        def work(n): return shelf[n]
        """,
    "zipfile and tarfile": """
        import io, tarfile
        with zipfile.ZipFile("a.zip", "w") as out:
            for n in range(4): out.writestr(str(n), "x" * n)
        with tarfile.open("a.tgz", "w:gz") as out: out.add("a.zip")
        zipped, tar = zipfile.ZipFile("a.zip"), tarfile.open("a.tgz")
        in_memory = zipfile.ZipFile(io.BytesIO(pathlib.Path("a.zip").read_bytes()))
        def work(n): return zipped.read(str(n)), in_memory.read(str(n)), tar.extractfile("a.zip").read(n)
        """,
    "numpy archive": """
        numpy.savez("parts.npz", a=numpy.arange(5), b=numpy.array([{}, 1, 2]))
        parts = numpy.load("parts.npz", allow_pickle=True)
        def work(n): return int(parts["a"][n]), parts["b"][n]
        """,
    "h5py file": """
        with h5py.File("a.h5", "w") as out: out["group/x"] = [4, 5, 6]
        file = h5py.File("a.h5")
        column = file["group/x"]
        def work(n): return int(file["group"]["x"][n]), int(column[n])
        """,
    "msgspec structs": """
        import enum, typing
        Size = typing.Annotated[int, msgspec.Meta(gt=0)]
        class Kind(enum.Enum): OAK = 1
        class Tree(msgspec.Struct, frozen=True, rename="upper"):
            kind: Kind = Kind.OAK
            size: Size = K
            leaves: "list[Leaf]" = []
        class Leaf(msgspec.Struct):
            tree: Tree | None = None
        Pair = msgspec.defstruct("Pair", ["a", "b"])
        def work(n): return repr(msgspec.json.decode('{"LEAVES": [{}]}', type=Tree)), repr(Pair(n, 1))
        """,
    "numba functions": """
        @numba.njit
        def add(n): return n + K
        def plain(n): return add(n) * 2
        fast = numba.njit(plain)
        @numba.vectorize(["int64(int64)"])
        def square(n): return n * n
        @numba.njit("int64(int64)")
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        def work(n): return fast(n), int(square(n)), fib(n + 5)
        """,
    "numba classes": """
        from numba.experimental import jitclass
        @jitclass([("total", numba.int64)])
        class Sum:
            def __init__(self, start): self.total = start + 1
            def plus(self, n): return self.total + n + K
        class Plain:
            def __init__(self): self.sum = Sum(10)
        spec = [("sum", Sum.class_type.instance_type)]
        Holder = jitclass(spec)(Plain)
        held = Holder().sum
        def work(n): return Sum(n).plus(1), held.plus(n), isinstance(Holder().sum, Sum)
        """,
    "jax functions": """
        @jax.jit
        def add(x): return x + K
        slope = jax.jit(jax.grad(lambda x: x * x))
        def work(n): return int(add(n)), float(slope(1.0 * n))
        """,
    "torch compiled": """
        @torch.compile(backend="eager")
        def add(x): return x + K + torch.compiler.is_compiling()
        class Net(torch.nn.Linear):
            def forward(self, x): return super().forward(x) + torch.compiler.is_compiling()
        fast = torch.compile(Net(1, 1), backend="eager", fullgraph=True)
        fast.register_forward_hook(lambda module, args, result: result * 3)
        def work(n): return add(torch.tensor(n)).item(), fast(torch.ones(1) * n).item()
        """,
    "torch scripted": """
        @torch.jit.script
        def squash(x: torch.Tensor, by: int = 1) -> torch.Tensor: return x / (by + x)
        net = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Dropout(), torch.nn.Linear(2, 1)).eval()
        scripted, traced = torch.jit.script(net), torch.jit.trace(net, torch.ones(1))
        scaled = torch.jit.trace(lambda x: x * K, torch.ones(1))
        @torch.jit.ignore
        def in_python(x: torch.Tensor) -> torch.Tensor: return x + K
        @torch.jit.script
        def mixed(x: torch.Tensor) -> torch.Tensor: return 2 * in_python(x)
        K = 6
        def work(n):
            shared = next(scripted.parameters()) is net[0].weight
            return [f(torch.ones(1) * n).item() for f in (squash, scripted, traced, scaled, mixed)], shared
        """,
    "torch parametrized": """
        class Twice(torch.nn.Module):
            def forward(self, x): return 2 * x
        net = torch.nn.Sequential(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 1)))
        torch.nn.utils.parametrize.register_parametrization(net[0], "bias", Twice())
        def work(n):
            with torch.nn.utils.parametrize.cached():
                return net(torch.ones(2) * n).item(), type(net[0]).__name__
        """,
}
