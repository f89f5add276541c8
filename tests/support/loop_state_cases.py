"""These tables hold loops whose state the workers copy or predict, and cells with several loops.

`loop_cases` describes the format.
"""

from .loop_cases import parse

PARALLEL = parse(r"""
## a column that is shuffled and put back
Z = np.arange(12.0).reshape(4, 3)
def score(Z):
    return float(Z[0].sum())
--
for j in range(3):
    saved = Z[:, j].copy()
    Z[:, j] = saved[::-1]
    out.append(score(Z))
    Z[:, j] = saved
## work only where carried state allows
done = {3: 0}
for x in xs:
    if x not in done:
        done[x] = loud(x)
## an array through a view
m = np.zeros((12, 2))
for i in xs:
    row = m[i]
    row += f(i)
## an estimator that is refitted
class Ridge:
    def fit(self, x):
        self.coef_ = g(x)
        return self
    def score(self, x): return self.coef_ * x
clf = Ridge()
--
for x in xs:
    clf.fit(x)
    out.append(clf.score(x))
## skip what is done
done = {3: 0}
for x in xs:
    if x in done:
        continue
    done[x] = f(x)
## a config that is updated for each run
config = {"lr": 0, "epochs": 3}
def train(c): return g(c["lr"]) * c["epochs"]
--
for lr in (0.1, 0.01, 0.001):
    config["lr"] = lr
    out.append(train(config))
## a scratch slot
args = [0, 3, 5]
for x in xs:
    args[0] = x
    out.append(f(sum(args)))
## a schedule
n = 640
for _ in xs:
    out.append(f(n))
    n //= 2
## a schedule that depends on the item
rate, step = 1.0, 0
for x in xs:
    if x % 3 == 0:
        continue
    half = x // 2
    for _ in range(half):
        step += 1
    rate = rate * 0.5 + math.sqrt(step)
    out.append((step, g(rate)))
## a schedule at an error
n = 0
for x in xs:
    n += 1
    out.append(picky(n + 4))
    n += 1
## a schedule at a break
n = 1
for x in xs:
    n *= 2
    total += f(n)
    if total > 300:
        break
    n += 1
## a schedule over a generator
n = 0
for x in (y * 2 for y in xs):
    n += x
    out.append(f(n))
## a list that grows by the item
chosen = []
for x in xs:
    chosen.append(x)
    out.append(f(sum(chosen)))
## a scratch array that the notebook reads
buffer, acc = np.zeros(3), np.zeros(3)
for x in xs:
    buffer[:] = x
    out.append(g(buffer).sum())
    acc += buffer * f(x)
    out.append(buffer)
## a scratch array that a function fills
buffer = np.zeros(3)
def energy(x):
    buffer[:] = x
    return buffer.sum()
--
for x in xs:
    out.append(energy(x))
says: started again
## a slot that is filled by work
config = {"width": 0}
def train(): return g(config["width"])
--
for x in xs:
    config["width"] = f(x)
    out.append(train())
## the shape of the array that is filled
grid = np.zeros((12, 3))
for x in xs:
    for j in range(grid.shape[1]):
        grid[x, j] += f(j + grid.shape[0])
## keys by that name
done = {3: 0}
for x in xs:
    if x not in done.keys():
        done[x] = f(x)
## keys that come twice
seen = {1}
for x in xs:
    key = x % 5
    if key in seen:
        continue
    seen.add(key)
    out.append(loud(key))
## a grid with gaps
table = {(0, 1): "kept"}
for a in xs:
    for b in range(3):
        if (a, b) in table:
            continue
        table[a, b] = f(a + b)
## items that fail and are not stored
done = {0: 0}
for x in xs:
    if x in done:
        continue
    try:
        done[x] = picky(x)
    except ValueError:
        out.append(x)
## an element that a function changes
arms = [np.ones(3) for _ in xs]
def pull(arm, i):
    arm *= i + 2
--
for i in xs:
    pull(arms[i], i)
## an element that its method changes
class Arm:
    def pull(self, i):
        self.n = f(i)
arms = {name: Arm() for name in "abcde"}
--
for i, name in enumerate(arms):
    arms[name].pull(i)
    out.append(arms[name].n)
## a value that is read back
table, other = {}, {}
for x in xs:
    table[x], other[x] = [f(x)], g(x)
    table[x].append(f(other[x]))
    out.append(g(table[x][1]))
## a value that is read back and fails
table = {}
for x in xs:
    table[x] = Box(x)
    table[x].n = picky(table[x].n)
## the last of a list that is read back
for x in xs:
    out.append([f(x)])
    total += g(out[-1][0])
## several loops
for x in xs:
    out.append(f(x))
for y in out:
    total += y
    print(total)
squares = {y: g(y) for y in out}
says: line 7: 12 iterations ran in
## loops inside other statements
with open("out.txt", "w") as file:
    if xs:
        try:
            for x in xs:
                print(picky(x), file=file)
        except ValueError as error:
            out.append(str(error))
## a loop inside a while
while total < 3000:
    for x in xs:
        total += f(x)
        if x > total % 12:
            break
    else:
        continue
    out.append(total)
says: iterations ran in
## a comprehension in the items
for y in [f(x) for x in xs]:
    out.append(g(y))
## map and filter
import functools
--
a = list(map(f, xs))
b = sum(map(lambda x, y: g(x) * y, xs, a))
c = sorted(filter(functools.partial(f), xs))
d = list(map(str, a))
print(*map(f, xs))
says: line 4: 12 iterations
## a map of the user's own
def map(function, items):
    return ["mine"]
--
out = list(map(f, [f(x) for x in xs]))
## a loop inside a setting
with np.errstate(divide="raise"):
    for x in xs:
        out.append(np.divide(1.0, 5 - x))
## a loop inside a manager that the workers do not enter
import contextlib
@contextlib.contextmanager
def timer():
    yield
--
with timer():
    for x in xs:
        out.append(f(x))
says: did not enter the `with` on line 2
## a progress bar around a nest that runs as it is
from tqdm import tqdm
--
ys = [f(x) for x in xs]
for a in tqdm(ys[:3]):
    for b in (1, 2):
        total += a * b
says: 3/3
## quick comprehensions run as they are
k = 5
pairs = [(x, (last := x + k)) for x in xs]
ys = [f(a * b) for a, b in pairs]
""")

NOTED = parse(r"""
## a helper that collects results
log = []
def note(y):
    log.append(y)
--
for x in xs:
    y = f(x)
    note(y)
says: `note(y)` on line 4 was not parallel because of `log`
## generations
people = [1, 2, 3]
for _ in range(3):
    scores = [f(p) for p in people]
    people = [s % 7 for s in scores]
says: The one on line 4 is split instead
## a sequential loop beside a parallel one
x = 1
for _ in xs:
    x = f(x) % 97
ys = [g(x + y) for y in xs]
says: The loop on line 3 is not parallel
## a failed key that comes again
done = {}
for x in xs:
    key = x % 4
    if key in done:
        continue
    try:
        done[key] = picky(key)
    except ValueError:
        out.append(x)
says: what `done` holds
## a copy that shares data with a result
alias = out
for x in xs:
    out.append(f(x))
    total += g(len(alias))
""")

REFUSED = parse(r"""
## a model that builds on its last fit
class Model:
    weight = 0
    def fit(self, x): self.weight += x
    def score(self): return self.weight
model = Model()
--
for x in xs:
    model.fit(x + 1)
    out.append(model.score())
says: depends on `model`
## results that a function stores
results = [0] * 12
def run(x): results[x] = f(x)
def count(): return len(results)
--
for x in xs:
    count()
    run(x)
says: line 4 cannot be split: it changes `results`
## a refusal that the cell would swallow
x = 1
--
try:
    for _ in xs:
        x = f(x) % 97
except Exception:
    pass
says: depends on `x`
## a schedule that the work changes
n = 1
--
for x in xs:
    if f(n) % 2:
        n += 1
    n += 2
says: depends on `n`
""")

#: Whether these are split depends on where the chunks happen to end.
RARE_CHANGES = parse(r"""
## one element of a large array
big = np.zeros(1_000_000)
def poke(x):
    big[777_777] += x == 5
--
for x in xs:
    poke(x)
after: big = big.sum()
## a late change to one of many records, which a distant iteration undoes
records = [{"x": x} for x in range(5000)]
def step(x):
    if x in (700, 1900):
        records[4321]["x"] *= -1
    return records[4321]["x"] * sum(range(2000))
--
for x in range(2000):
    out.append(step(x))
## a change in one iteration only
log = [0]
def step(x):
    if x == 150:
        log[0] = 1
    return x
--
for x in range(200):
    out.append(step(x))
## a change that a later iteration undoes
stack = []
def step(x):
    stack.append(x) if x % 2 == 0 else stack.clear()
    return len(stack)
--
for x in range(2000):
    out.append(step(x))
""")

MODELS = """
from sklearn.cluster import HDBSCAN
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import ElasticNet, Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
X = np.random.default_rng(1).normal(size=(40, 2))
y = X[:, 0] + X[::-1, 1]
"""

SKLEARN = parse(r"""
## one estimator
model = Ridge()
for x in xs:
    model.set_params(alpha=x + 1)
    model.fit(X, y)
    coef = model.coef_
    out.append(model.score(X, y))
never: twice
## settings and fit in one line
model = Ridge().fit(X, -y)
for x in xs:
    out.append(model.set_params(alpha=x + 1).fit(X, y).score(X, y))
never: twice
## a pipeline over folds
pipe = make_pipeline(StandardScaler(), Ridge())
for rows in (np.arange(x, 40) for x in xs):
    pipe.fit(X[rows], y[rows])
    out.append(pipe.predict(X[:2]))
never: twice
## datasets by models
models = [Ridge(1), Ridge(9)]
--
for p in [1, 2, 3]:
    Z = X ** p
    for m in models:
        m.fit(Z, y)
        out.append(m.score(Z, y))
never: again
## a nest of datasets and models
models = [Ridge(1), Ridge(9)]
--
for p in [1, 2, 3]:
    for m in models:
        out.append(m.fit(X ** p, y).score(X, y))
says: 6 iterations
## pipelines that share a step
scaler = StandardScaler()
pipes = {a: make_pipeline(scaler, Ridge(a)) for a in (1, 2, 3, 4)}
--
for a, pipe in pipes.items():
    pipe.fit(X * a, y)
    out.append(pipe.score(X, y))
## a fit inside a function
model = Ridge()
def evaluate(rows): return model.fit(X[:rows], y[:rows]).score(X, y)
--
for x in xs:
    out.append(evaluate(x + 5))
## a fit in some iterations only
model = Ridge().fit(X, y)
for x in xs:
    model.set_params(alpha=x + 1)
    if x == 5:
        model.fit(X, -y)
    out.append(f(x))
## the fit of the iteration before
model = Ridge().fit(X, y)
for x in xs:
    out.append(model.predict(X[:1]))
    model.fit(X * (x + 1), y)
## an estimator that predicts without a fit
model = GaussianProcessRegressor().fit(X, y)
for x in xs[:6]:
    out.append(model.predict(X[:1]))
    model.fit(X[x:], y[x:] * x)
after: model = model.predict(X[:3])
## a model that is stored and then fitted
models = {}
for x in xs:
    models[x] = Ridge(x + 1)
    models[x].fit(X, y)
## a tree that counts its queries
from sklearn.neighbors import KNeighborsRegressor
near = KNeighborsRegressor().fit(X, y)
--
for x in xs:
    out.append(near.predict(X[x : x + 1]))
after: del near
## a result that holds its input
for n in (5, 9):
    m = HDBSCAN(min_cluster_size=n, copy=True).fit(X)
after: m = m._raw_data is X
""")

SKLEARN_REFUSED = parse(r"""
## a warm start
model = ElasticNet(warm_start=True, max_iter=2, tol=1e9)
--
for x in xs:
    model.set_params(alpha=0.01 * (x + 1))
    model.fit(X, y)
    out.append(model.coef_.copy())
says: warm_start
## a warm start that an item turns on
model = ElasticNet(max_iter=1, tol=1e9, alpha=0.01)
grid = [{"warm" + "_start": True}] * 6
--
for settings in grid:
    model.set_params(**settings)
    model.fit(np.c_[X[:, 0], X[:, 0] + 0.1 * X[:, 1]], y)
    out.append(model.coef_.copy())
says: `model`
## a partial fit in a function
model = SGDRegressor(random_state=0)
def learn(): return model.partial_fit(X, y).coef_.copy()
--
for x in xs:
    out.append(learn())
says: `model
""")

FIGURE = """
import matplotlib.pyplot as plt
fig, axes = plt.subplots(2, 2)
def drawn():
    found = [[(a.get_title(), [line.get_xydata() for line in a.lines]) for a in plt.figure(n).axes]
             for n in plt.get_fignums()]
    plt.close("all")
    return found
def there(x):
    assert os.getpid() != here or not splitting
    return f(x)
here = os.getpid()
def module(text):
    global charts
    import importlib, pathlib, sys, textwrap
    pathlib.Path("charts.py").write_text(textwrap.dedent(text))
    sys.modules.pop("charts", None)
    sys.path.insert(0, os.getcwd())
    charts = importlib.import_module("charts")
    sys.path.remove(os.getcwd())
"""

#: Each of these calls `there`, which fails if the loop is split and it runs in the notebook.
DRAWING = parse(r"""
## a keyword with the name of a positional-only parameter
def study(a, /, ax, **more):
    y = pow(there(a), 2)
    ax.plot([y, more["a"], more["more"]])
    return y
--
for x, ax in zip(xs, axes.flat):
    out.append(study(x, ax, a=10, more=20))
## a helper that only draws
def draw(y):
    plt.figure()
    plt.plot([0, y])
--
for x in xs[:3]:
    draw(there(x))
## a helper that computes and draws
def study(x, ax, scale=2):
    y: float = there(x) * scale
    ax.plot([0, y])
    ax.set_title(f"{x}")
    return y
--
for x, ax in zip(xs, axes.flat):
    y = study(x, ax)
## a helper whose arguments come from a tuple
def study(first, x, scale, last, ax):
    ax.plot([first, there(x) * scale, last])
--
for pair, ax in zip([(1, 2), (3, 4), (5, 6)], axes.flat):
    study(0, *pair, 9, ax=ax)
## axes that are looked up, and changed through what they hold
for i in range(2):
    ax = axes[0, i]
    ax.plot([0, there(i)])
    axes[0, i].lines[0].remove()
    ax.plot([1, there(i)])
never: started again
## a helper whose variable is set in an inner loop
def study(x, ax):
    for step in range(1 + x):
        y = there(step)
    ax.plot([0, y])
    return y
--
for x, ax in zip(xs, axes.flat):
    out.append(study(x, ax))
## helpers within helpers
def line(ax, y, **style):
    ax.plot([0, y], **style)
def study(x, ax):
    line(ax, there(x), color="red")
    return there(x + 1)
def outer(x, ax):
    return study(x, ax)
--
for x, ax in zip(xs, axes.flat):
    out.append(outer(x, ax))
## a helper that finishes the figure that is open
def study(x):
    plt.plot([0, there(x)])
    out.append(len(plt.gcf().axes))
    plt.close()
--
for x in xs[:3]:
    study(x)
## a helper that draws on axes of the notebook
def study(x):
    axes[0, 0].plot([0, there(x)])
--
for x in xs[:4]:
    study(x)
## a class method of a module, whose names the notebook uses for other things
module('''
    import math
    SCALE = 3
    class Chart:
        @classmethod
        def of(cls, work, x, *, ax, marks=(1, 2), **style):
            y = math.sqrt(max(work(x), 2)) * SCALE
            return cls().draw(ax, [0, y, len(marks)], **style)
        def draw(self, ax, ys, **style):
            ax.plot(ys, **style)
            return ys
    ''')
SCALE = math = max = None
--
for x, ax in zip(xs, axes.flat):
    out.append(charts.Chart.of(there, x, ax=ax, color="red"))
## a module's function that changes an object by drawing it, and then uses it
module('''
    class Curve:
        def __init__(self, y): self.y, self.titles = y, []
        def show(self, ax): self.titles.append(ax.set_title(str(self.y)).get_text())
    def study(work, x, ax):
        curve = Curve(work(x))
        curve.show(ax)
        return sorted(curve.titles, key=int)
    ''')
--
for x, ax in zip(xs, axes.flat):
    titles = charts.study(there, x, ax)
    out.append(titles)
says: part of `charts.study(there, x, ax)` on line 3 was not parallel because it draws
## a module's function that draws with pyplot
module('''
    import matplotlib.pyplot as plt
    def study(work, x):
        y = work(x)
        plt.plot([0, y])
    ''')
study = charts.study
--
for x in xs[:4]:
    study(there, x)
## a helper that imports pyplot itself
def draw(y):
    import matplotlib.pyplot
    matplotlib.pyplot.plot([0, y])
    return y
--
for x in xs[:4]:
    out.append(draw(there(x)))
## axes inside items
jobs = [{"x": x, "ax": ax} for x, ax in enumerate(axes.flat)]
def solve(job): job["y"] = there(job["x"])
--
for job in jobs:
    solve(job)
    job["ax"].plot([0, job["y"]])
    job["ax"].set_title(str(job["y"]))
## axes beside a generator
for ax, x in zip(axes.flat, (x * 2 for x in xs)):
    y = there(x)
    ax.set_title(str(y))
    out.append(ax is not None)
## rows of axes
for x, row in enumerate(axes):
    y = there(x)
    for ax in row:
        ax.plot([0, y])
## an object that notes where it was drawn
class Curve:
    def __init__(self, y): self.y = y
    def plot(self, ax, label):
        self.title = ax.set_title(label).get_text()
        ax.plot([0, self.y])
--
for x in xs[:3]:
    curve = Curve(there(x))
    curve.plot(axes[0, 0], f"{x}")
## a colormap
shade = plt.get_cmap("Set2")
--
for x in xs[:4]:
    axes[0, 0].plot([0, there(x)], color=shade(x))
## an item that is changed and then drawn
boxes = [Box(n) for n in range(3)]
def solve(box): box.y = [0, there(box.n)]
def draw(box, ax): return [ax.plot(box.y) for _ in "a"] and None
--
for box in boxes:
    solve(box)
    draw(box, axes[0, 0])
    out.append(sum(box.y))
""")

#: The lines of these functions would give another figure if the workers ran some of them.
DRAWING_AS_A_WHOLE = parse(r"""
## a module's function that keeps state for its drawing
module('''
    _notes = []
    def note(y): _notes.append(y)
    def title(ax): ax.set_title(str(_notes))
    def study(x, ax):
        note(x)
        title(ax)
    ''')
--
for x, ax in zip(xs, axes.flat):
    charts.study(there(x), ax)
## a module's function that reads a global which another sets
module('''
    count = 0
    def step():
        global count
        count += 1
    def study(x, ax):
        step()
        ax.set_title(str(count))
    ''')
--
for x, ax in zip(xs, axes.flat):
    charts.study(there(x), ax)
## a module's function that changes matplotlib's settings
module('''
    import matplotlib
    def widen(x): matplotlib.rcParams["lines.linewidth"] = x
    def study(x, ax):
        widen(x)
        ax.set_title(str(ax.plot([0, 1])[0].get_linewidth()))
    ''')
--
for x, ax in zip(xs, axes.flat):
    charts.study(there(x), ax)
## a module's function that changes a library's setting
module('''
    import numpy as np
    def study(x, ax):
        np.set_printoptions(precision=x)
        ax.set_title(str(np.array([np.pi])))
    ''')
--
for x, ax in zip(xs, axes.flat):
    charts.study(there(x), ax)
after: np.set_printoptions(precision=8)
## a module's function that changes a library's setting inside a block that does not undo it
module('''
    import numpy as np
    def study(x, ax):
        with np.errstate(all="ignore"):
            np.set_printoptions(precision=x)
        ax.set_title(str(np.array([np.pi])))
    ''')
--
for x, ax in zip(xs, axes.flat):
    charts.study(there(x), ax)
after: np.set_printoptions(precision=8)
## a module's function whose class keeps a count
module('''
    class Count:
        n = 0
        @classmethod
        def next(cls):
            cls.n += 1
            return cls.n
    def study(x, ax):
        y = pow(x, Count.next())
        ax.plot([0, y])
    ''')
--
for x, ax in zip(xs, axes.flat):
    charts.study(there(x), ax)
## a function that handles an error of its drawing
module('''
    def study(x, ax):
        try:
            y = pow(x, 2)
            ax.plot([0, y], color="none such" if x == 2 else "red")
        except ValueError:
            print("failed", x)
    ''')
--
for x, ax in zip(xs, axes.flat):
    charts.study(there(x), ax)
## a function whose formula names its own variable
module('''
    import sys
    def fit(text):
        caller = sys._getframe(1)
        return eval(text.partition("~")[2], caller.f_globals, caller.f_locals)
    def study(total, ax):
        y = fit("y ~ abs(total)")
        ax.plot([0, y])
    ''')
--
for x, ax in zip(xs, axes.flat):
    charts.study(there(x), ax)
## a module that was edited after its import
module("def study(x, ax):\n    y = pow(x, 2)\n    ax.set_title(str(y))")
with open("charts.py", "w") as source:
    source.write("def study(x, ax):\n    y = pow(x, 33)\n    ax.set_title(str(y))")
--
for x, ax in zip(xs, axes.flat):
    charts.study(there(x), ax)
## a module's function that is called in an inner block
module("def study(x, ax):\n    y = pow(x, 2)\n    ax.set_title(str(y))")
--
for x, ax in zip(xs, axes.flat):
    if there(x):
        charts.study(x, ax)
""")

FRAMES = parse(r"""
## apply on rows, columns and groups
df["c"] = df.apply(lambda row: f(row.a) * len(row.s), axis=1)
df["d"] = df.a.apply(g)
df["e"] = df.a.map(f)
sums = df.groupby("s").a.apply(lambda part, k: f(part).sum() * k, k=2)
## apply that prints and changes the values
df["c"] = [{"n": n} for n in range(8)]
--
df["d"] = df.c.apply(lambda box: loud(box.pop("n")))
says: 8 iterations ran in
## each column from itself
for name in ("a", "c"):
    df[name] = df[name].map(lambda v: f(v) / 2)
## apply with what is not a function
df["c"] = df.s.map({"a": 1})
top = df[["a"]].apply("max")
ys = [f(a) for a in df.a]
""")

FRAMES_NOTED = parse(r"""
## apply that changes what is in a row
df["c"] = [[n] for n in range(8)]
--
df["d"] = df.apply(lambda row: f(row.c.pop()), axis=1)
says: it changes `df`
## apply inside a sequential loop
for _ in range(3):
    df["a"] = df["a"].apply(f) % 7
says: The one on line 3 is split instead
## apply with a function that keeps state
seen = []
def number(a):
    seen.append(a)
    return len(seen)
--
df["c"] = df.a.apply(number)
""")
