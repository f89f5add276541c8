"""These tables hold loops as people write them. `loop_comparison.HELPERS` has their common names.

Each case starts with `## name`. What comes before a line `--` is an earlier cell, `flags:` adds
flags, `after:` is run after the cell, `says:` must be part of what nbpar says, and `never:` must not.
"""

from typing import NamedTuple


class Case(NamedTuple):
    name: str
    setup: str
    cell: str
    flags: str
    after: str
    says: str
    never: str


def parse(text):
    cases = []
    for part in text.split("\n## ")[1:]:
        name, *lines = part.splitlines()
        extras = {
            key: next(
                (line.partition(": ")[2] for line in lines if line.startswith(f"{key}: ")), ""
            )
            for key in ("flags", "after", "says", "never")
        }
        code = "\n".join(line for line in lines if line.partition(": ")[0] not in extras)
        setup, _, cell = code.rpartition("\n--\n")
        cases.append(Case(name, setup, cell, **extras))
    return cases


PARALLEL = parse(r"""
## append
for x in xs:
    out.append(f(x))
says: 12 iterations ran in
## grid search
grid = [Box(n) for n in (3, 9, 4, 9, 1, 6)]
curve = np.zeros(6)
--
scores, total, best = {}, 0.0, None
for i, cfg in enumerate(grid):
    if cfg.n == 4:
        continue
    s = g(cfg.n)
    scores[f"c{i}"] = s
    total += s
    curve[i] = s
    if best is None or s > best[0]:
        best = (s, cfg)
print(best[0])
says: the notebook finished lines 7-11 (`best`, `curve`, `scores`, `total`) itself, in the loop's order
## extend, add and update
seen, table = set(), {}
for x in xs:
    out.extend([f(x), g(x)])
    seen.add(f(x) % 5)
    table.update({x % 3: f(x)}, last=x)
## extend from iterators
for x in xs:
    out.extend(f(y) for y in range(x))
    out.extend(map(g, range(x % 3)))
## an iterator of the notebook's own objects
rows = [[k] for k in range(4)]
--
for x in xs:
    out.extend(rows[k] for k in range(f(x) % 4))
print([any(row is own for own in rows) for row in out])
## an iterator that fails partway
for x in xs:
    out.extend(picky(y) for y in range(x))
## a float sum is bit-identical
for x in range(3000):
    total += g(x) * 1e-3 ** (x % 7)
## strings and lists with +=
text = ""
for x in xs:
    text += f"{g(x):.3f},"
    out += [f(x)]
## arrays with +=
acc = np.zeros(3)
same = acc
for x in xs:
    acc += np.arange(3) * g(x)
## plain reassignment
for x in xs:
    total = total * 0.9 + g(x)
## counter entries
counts = Counter()
for x in xs:
    counts[f(x) % 4] += 1
    counts.update(str(f(x)))
## setdefault and defaultdict
groups, lists = {}, defaultdict(list)
for x in xs:
    groups.setdefault(f(x) % 3, []).append(g(x))
    lists[x % 2].append([f(x)])
## get with a default
counts = {}
for x in xs:
    key = f(x) % 3
    counts[key] = counts.get(key, 0) + g(x)
## running max and arg-max
top, where = -1, None
for i, x in enumerate(xs):
    y = f(x) % 11
    total = max(total, g(y))
    if y > top:
        top, where = y, i
## a heap of the best
for x in xs:
    heapq.heappush(out, (f(x) % 7, x))
    if len(out) > 3:
        heapq.heappop(out)
## rows and slices of an array
m = np.zeros((12, 4))
for i in range(len(m)):
    m[i, :2] = f(i), g(i)
    m[i][3] = f(i)
## an open file
log = open("log.txt", "w")
for x in xs:
    log.write(f"{f(x)}\n")
    print(x, g(x), file=log)
    json.dump({"x": f(x)}, log)
log.close()
## a csv writer
import csv
file = open("t.csv", "w")
writer = csv.writer(file)
--
for x in xs:
    writer.writerow([x, f(x)])
file.close()
## a file that each iteration appends to
for x in xs:
    y = f(x)
    with open("log.txt", "a") as file:
        file.write(f"{y} {g(x)}\n")
## a file that the notebook reads once a worker has written it
import pathlib, zipfile
--
archive = zipfile.ZipFile("all.zip", "w")
for x in xs:
    y = f(x)
    pathlib.Path(f"{x}.txt").write_text(str(y))
    archive.write(f"{x}.txt")
archive.close()
after: names = zipfile.ZipFile("all.zip").namelist(); os.remove("all.zip")
## one name for two files
for x in xs:
    with open(f"{x}.txt", "w") as file:
        file.write(str(x))
    with open("log.txt", "a") as file:
        y = f(x)
        file.write(str(y))
## a file for each iteration
for x in xs[:4]:
    with open(f"{x}.txt", "w") as file:
        file.write(str(f(x)))
    with open(f"{x}.txt") as file:
        out.append(file.read())
says: `file` could not be brought back
## continue and break
for x in xs:
    y = f(x)
    if y % 2:
        continue
    if y > 60:
        break
    z = g(y)
    out.append(z)
else:
    out.append("not reached")
## else after the last item
for x in xs:
    if f(x) < 0:
        break
else:
    print("none", x)
## a break on carried state
for x in itertools.count():
    y = f(x)
    total += y
    if total > 300:
        break
    late = g(x)
    out.append(late)
## a break before the work
for x in range(10**9):
    if len(out) == 3:
        break
    y = picky(x)
    out.append(loud(y))
## a continue on carried state
seen = set()
for x in xs:
    y = f(x) % 5
    if y in seen:
        continue
    seen.add(y)
    y = y + len(seen)
    out.append(y)
## try and except
errors = []
for x in xs:
    try:
        out.append(picky(x))
    except ValueError as e:
        errors.append((x, str(e)))
## try with continue, else and finally
for x in xs:
    try:
        y = picky(x)
    except (KeyError, ValueError):
        print("skipped", x)
        continue
    else:
        out.append(y)
    finally:
        total += 1
    out.append(g(y))
## a handler that raises again
for x in xs:
    try:
        total += picky(x)
    except ValueError as e:
        out.append(e)
        raise
## an error just before a try
for x in xs:
    y = picky(x)
    try:
        out.append(f(y))
    except ValueError:
        total += 1
    finally:
        total += 10
## a key made before the error
groups = defaultdict(list)
for x in xs:
    try:
        groups[x].append(picky(x))
    except ValueError:
        pass
## a KeyError of the notebook's own
counts = {}
for x in xs:
    y = f(x) % 3
    try:
        counts[y] += 1
    except KeyError:
        counts[y] = 1
## a context manager that swallows
class Quiet:
    def __enter__(self): pass
    def __exit__(self, *error): return True
--
for x in xs:
    with Quiet():
        out.append(picky(x))
        total += 1
    out.append(-x)
## an error leaves the earlier effects
for x in xs:
    total += 1
    y = picky(x)
    out.append(y)
print("not reached")
## an error in the notebook's part
a = np.zeros(5)
for x in xs:
    y = f(x)
    a[x] = y
    z = g(x)
    out.append(z)
## an error in the source
def stream():
    yield from range(5)
    raise OSError("cut")
--
for x in stream():
    out.append(f(x))
## an item that cannot be unpacked
for a, b in [(1, 2), (3, 4), (5,)]:
    out.append(f(a + b))
## inner loops
for x in xs:
    row = 0
    for y in range(x):
        if y == 2:
            continue
        if y > 5:
            break
        out.append(f(x * y))
        row += y
    else:
        total += row
## a while inside
for x in xs:
    n = x + 1
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        total += 1
## a short nest is flattened
table = {}
for a in (1, 2):
    for b in range(a, 6):
        for c in "xy":
            table[a, b, c] = f(a * b)
says: 9 iterations
## a nest with an empty inner loop
for a in (2, 1, 0):
    for b in range(a):
        out.append(f(a + b))
## a result set in an inner loop
for x in xs:
    for epoch in range(3):
        loss = g(x + epoch)
        loss = f(loss)
    out.append(f(loss))
## zip, items and unpacking
names = dict(zip("abcdef", xs))
for i, ((k, v), (a, *rest)) in enumerate(zip(names.items(), [(1, 2, 3)] * 6), 1):
    out.append((i, k, f(v), a, rest))
## a generator
for x in (y * 2 for y in xs if y % 3):
    out.append(f(x))
## a generator that refills one array
def batches():
    buffer = np.zeros(3)
    for i in range(8):
        buffer[:] = i
        yield buffer
--
for batch in batches():
    out.append(f(batch.sum()))
## a dataset
class Data:
    def __len__(self): return 9
    def __getitem__(self, i):
        if i >= 9: raise IndexError
        return np.full(2, i), i % 2
data = Data()
--
for image, label in data:
    out.append((f(image), label))
## tqdm
from tqdm import tqdm
--
for x in tqdm(xs):
    out.append(f(x))
says: 12/12
## tqdm inside enumerate, and as a variable
from tqdm import tqdm
--
bar = tqdm(total=12)
for i, x in enumerate(tqdm(xs)):
    out.append(f(x))
    bar.update(1)
bar.close()
## a bar with a description
from tqdm import tqdm
boxes = [Box(n) for n in xs]
--
bar = tqdm(boxes)
for i, box in enumerate(bar):
    bar.set_description(f"at {i}")
    out.append(f(box.n + len(boxes)))
## prints in order
for x in xs:
    y = loud(x)
    total += y
    print("so far", total, end=" ")
    print("done")
## no carried state
for x in xs:
    y = f(x)
## no items
y = "old"
for x in []:
    y = f(x)
else:
    out.append(y)
## temporaries of some iterations
never = "old"
for x in range(200):
    if x == 3:
        early = f(x)
    if x < 0:
        never = 1
    out.append(g(x))
## a value carried forward
last = None
for x in xs:
    y = f(x)
    if y % 3 == 2:
        last = y
    out.append(last)
## the previous value
previous = 0
for x in xs:
    y = f(x)
    out.append(y - previous)
    previous = y
## del
y = "old"
for x in xs:
    y = [f(x)]
    out.append(y[0])
    del y
## walrus
for x in xs:
    if (y := f(x) % 7) > total:
        total = y
    out.append((z := g(x)) + total)
## a row built in steps
for x in xs:
    row = {"x": x}
    row["f"] = f(x)
    row.update(g=g(x))
    out.append(row)
## a row finished after it is stored
for x in xs:
    row = {}
    out.append(row)
    row["f"] = f(x)
    row["g"] = g(x)
## a row with a running total
for x in xs:
    row = {"f": f(x)}
    total += row["f"]
    row["total"] = total
    out.append(row)
## one value in two places
table = {}
for x in xs:
    y = [f(x)]
    out.append(y)
    table[x] = {"y": y}
## the first value becomes the accumulator
acc = None
for x in xs:
    y = np.ones(2) * f(x)
    if acc is None:
        acc = y
    else:
        acc += y
## items keep their identity
boxes = [Box(n) for n in xs]
for box in boxes:
    if f(box.n) % 2:
        keep = box
        out.append(box)
## notebook objects keep their identity
models = {"a": Box([1]), "b": Box([2])}
def pick(x):
    return Box(models["ab"[x % 2]].n)
--
for x in xs:
    chosen = pick(x)
    out.append((chosen, models["a"]))
## an item compared by identity
boxes = [Box(n) for n in xs]
special = boxes[4]
for box in boxes:
    out.append(f(box is special))
## members of a set keep their identity
boxes = [Box(n) for n in xs]
chosen = set(boxes[3:6])
for box in boxes:
    out.append((f(box in chosen), min(chosen, key=lambda b: b.n)))
after: del chosen
## a temporary that was stored long ago
for x in xs:
    if x == 2:
        row = [f(x)]
        out.append(row)
    total += g(x)
## a StopIteration
for x in xs:
    out.append(f(x))
    next(y for y in range(5) if y > x)
## redirected output
import contextlib, io
for x in xs:
    y = f(x)
    with contextlib.redirect_stdout(io.StringIO()):
        total += y
        print(total)
## views stay views
m = np.arange(24.0).reshape(12, 2)
--
for i in xs:
    f(i)
    out.append(m[i, ::-1])
m += 1
## items changed in place
records = [{"x": x} for x in xs]
for record in records:
    record["y"] = f(record["x"])
    total += record["y"]
## items changed by their methods
class Model:
    def fit(self, x):
        self.weights = [f(x)]
models = [Model() for _ in xs]
--
for model, x in zip(models, xs):
    model.fit(x)
    out.append(model.weights)
## rows changed in place
m = np.arange(24.0).reshape(12, 2)
for row in m:
    row -= g(row.sum())
## an item given a running total
records = [{"x": x} for x in xs]
for record in records:
    total += f(record["x"])
    record["total"] = total
## writing to the list that is iterated
for i, x in enumerate(xs):
    xs[i] = f(x)
## writing to the dict that is iterated
table = {x: x for x in xs}
for k, v in table.items():
    table[k] = f(v)
## an element replaced by a function of itself
a = np.arange(12.0)
for i in range(len(a)):
    a[i] = g(a[i])
## a field of an indexed record
records = [{"x": x} for x in xs]
for i in range(len(records)):
    records[i]["y"] = f(records[i]["x"])
## a bucket through a temporary
buckets = {0: [], 1: []}
for x in xs:
    bucket = buckets[x % 2]
    bucket.append(f(x))
## an alias of carried state
alias = out
for x in xs:
    out.append(f(x))
    total += len(alias)
## attributes of an object
stats = Box(0)
stats.log = []
for x in xs:
    stats.n += f(x)
    stats.log.append(g(x))
## a helper that reads the loop variable
def current():
    return f(x)
--
for x in xs:
    out.append(current())
## functions made in the body
for x in xs:
    def scaled(y):
        return y * x
    out.append(sorted(range(4), key=lambda y: -scaled(y) % 5))
after: out.append(scaled(2)); x = 100; out.append(scaled(2))
## stored lambdas bind late
for x in xs:
    total += f(x)
    out.append(lambda: x)
after: out = [h() for h in out]
## stored closures
def adder(n):
    return lambda y: y + n + K
K = 1
--
for x in xs:
    out.append(adder(x))
after: K = 50; out = [h(1) for h in out]
## imports and annotations
for x in xs:
    import statistics
    y: float = statistics.mean([x, f(x)])
    out.append(y)
## match
for x in xs:
    match divmod(f(x), 3):
        case (q, 1): kind = q
        case _: kind = None
    out.append(kind)
## seeded draws
for x in xs:
    rng = np.random.default_rng(x)
    out.append(rng.random())
## lru_cache and cached_property
import functools
@functools.lru_cache
def slow(n):
    return {"n": n * 3}
class Table:
    @functools.cached_property
    def rows(self):
        return [1, 2, 3]
table = Table()
--
for x in xs:
    out.append(slow(x % 3)["n"] + sum(table.rows))
after: table.rows
## a cache by name
cache = {}
def slow(n):
    if n not in cache:
        cache[n] = f(n)
    return cache[n]
--
for x in xs:
    out.append(slow(x % 3))
says: `cache` changed in the workers only
## private scratch
buffer = np.zeros(100_000)
def fill(x):
    buffer[:] = x
--
for x in xs:
    fill(x)
    buffer[0] = 1
    out.append(buffer.sum())
flags: --private buffer
after: del buffer
## a change that the iteration undoes
w = np.arange(5.0)
def slope(i):
    old = w[i]
    w[i] += 1
    value = (w**2).sum()
    w[i] = old
    return value
--
for i in range(5):
    out.append(slope(i))
## a list comprehension
x = "mine"
ys = [f(x) for x in xs if x % 2]
## a dict comprehension with two loops
table = {(a, b): loud(a * b) for a in range(2) for b in range(3)}
## a set comprehension in a call
print(sorted({f(x) % 5 for x in xs}))
## a generator expression
total = sum(g(x) for x in xs)
## a comprehension with a walrus
ys = [y for x in xs if (y := f(x)) % 2]
## a comprehension's variable is its own
x = 100
def shifted(y):
    return x + y
--
ys = [shifted(x) for x in xs]
## a comprehension that fails
ys = "old"
ys = [picky(x) for x in xs]
## shared data that is read, and written in the body
import nbpar
data, result = nbpar.share(np.arange(12.0)), nbpar.share(np.zeros(12))
--
for i in xs:
    result[i] = g(data[i])
## shared rows changed in place
import nbpar
m = nbpar.share(np.arange(24.0).reshape(12, 2))
--
for row in m:
    row += g(row.sum())
## an item changed on both sides of the notebook's error
records = [{"x": x} for x in xs]
a = np.zeros(5)
for r in records:
    r["before"] = f(r["x"])
    a[r["x"]] = g(r["x"])
    r["after"] = g(r["x"])
## an item changed on both sides of a break
boxes = [Box(n) for n in xs]
def mark(box, name):
    setattr(box, name, f(box.n))
--
for box in boxes:
    mark(box, "before")
    total += box.n
    if total > 12:
        break
    mark(box, "after")
## a temporary changed past the notebook's error
a = np.zeros(5)
def grow(row):
    row.append(1)
--
for x in xs:
    row = [f(x)]
    a[x] = f(x)
    grow(row)
says: `row` could not be brought back
## the notebook's error in an inner loop
m = np.zeros((12, 3))
for i in xs:
    for j in range(i):
        m[i, j] = f(i + j)
says: `j` could not be brought back
## an item that a break leaves before the notebook's part gets it
boxes = [Box(n) for n in xs]
for box in boxes:
    if f(box.n) > 5:
        break
    out.append(box)
    box.n = 0
## many records that are only read
records = [{"x": x, "tags": [x]} for x in range(100)]
for i in xs:
    out.append((f(records[i]["x"]), records[i]["tags"]))
## lines of a file
import pathlib, re
pathlib.Path("text.txt").write_text("a b c\n# no\nb c d\n\nd a\n")
--
vocab, docs = {}, []
for line in open("text.txt"):
    line = line.strip()
    if not line or line.startswith("#"):
        continue
    words = re.findall(r"\w+", line.lower())
    docs.append([vocab.setdefault(w, len(vocab)) for w in words])
## a symmetric distance matrix
pts = np.arange(24.0).reshape(12, 2) ** 1.5
--
D = np.zeros((12, 12))
for i in range(12):
    for j in range(i + 1, 12):
        D[i, j] = D[j, i] = np.linalg.norm(pts[i] - pts[j])
## early stopping with patience
best, bad = float("inf"), 0
for depth in range(1, 30):
    loss = abs(g(depth) - 1)
    if loss < best:
        best, best_depth, bad = loss, depth, 0
    else:
        bad += 1
        if bad >= 3:
            print("stopping at", depth)
            break
## timing each iteration
import time
--
times = {}
for n in (10, 100, 1000):
    start = time.perf_counter()
    sorted(map(f, range(n)))
    times[n] = time.perf_counter() - start > 0
after: del start
## retries
def fetch(x, attempt):
    if attempt < x % 4: raise ConnectionError(x)
    return {"id": x}
--
failed = []
for x in xs:
    for attempt in range(3):
        try:
            out.append(fetch(x, attempt))
            break
        except ConnectionError:
            continue
    else:
        failed.append(x)
## rows into sqlite
import sqlite3
con = sqlite3.connect(":memory:"); con.execute("create table t(a, b)")
--
for x in xs:
    con.execute("insert into t values (?, ?)", (x, f(x)))
    if x % 5 == 0:
        con.commit()
after: out = con.execute("select * from t").fetchall(); con.close()
## results in a dataclass and nested dicts
from dataclasses import dataclass
@dataclass
class Result:
    name: str
    score: float
--
results = {}
for name, seed in itertools.product("ab", range(3)):
    if name not in results:
        results[name] = {}
    results[name][seed] = Result(name, g(seed))
## welford
n, mean, m2 = 0, 0.0, 0.0
for x in xs:
    v = g(f(x))
    n += 1
    delta = v - mean
    mean += delta / n
    m2 += delta * (v - mean)
    err = math.sqrt(m2 / n)
## a timer context
import contextlib, time
@contextlib.contextmanager
def timer(name):
    yield
    print(name, "done")
--
for x in xs:
    with timer(x):
        total += g(x)
        out.append(f(x))
## in the notebook's own process
for x in xs:
    total = f(total) % 97
flags: --workers 0
""")

#: Serial's result, with a note that some or all of it was not parallel.
NOTED = parse(r"""
## nothing but carried state
v = [1]
for _ in range(8):
    v.append(v[-1] * 2)
says: nothing for the workers
## the size of a file that each iteration appends to
for x in xs:
    y = f(x)
    with open("log.txt", "a") as file:
        file.write(str(y))
    out.append(os.path.getsize("log.txt"))
## a file that the body writes for a function
def read(path):
    with open(path) as file:
        return json.load(file)
--
for x in xs:
    with open("cfg.json", "w") as file:
        json.dump(f(x), file)
    out.append(read("cfg.json"))
says: because it uses a file that iterations share
## a cache that numbers its keys
id_cache = {}
def number(word):
    return id_cache.setdefault(word, len(id_cache))
--
for x in xs:
    out.append(number(f(x) % 5))
says: `id_cache`
## eval of a name
a, b = 1, 2
for name in "ab":
    out.append(f(eval(name)))
says: `eval` looks for `a`
## a change of folder
os.mkdir("in")
for x in xs[:2]:
    os.chdir(".." if x else "in")
    out.append(os.listdir())
after: os.rmdir("in")
says: working folder
## a method that keeps state
class Meter:
    n = 0
    def note(self, y):
        self.n = self.n * 0.5 + y
meter = Meter()
--
for x in xs:
    meter.note(f(x))
says: `meter.note(f(x))` on line 3 was not parallel because of `meter`
## a helper that reads carried state
def share(y):
    return y / total
--
for x in xs:
    y = f(x)
    total += y
    out.append(share(y))
says: because of `total`
## work under a condition on carried state
for x in xs:
    y = f(x) % 7
    if y > total:
        total = y
        loud(y)
## a table that a helper fills
table = {}
def first_seen(x):
    return table.setdefault(x % 3, x)
--
for x in xs:
    out.append(first_seen(x))
says: the word `cache`
## a global that is set up on first use
model = None
def predict(x):
    global model
    if model is None:
        model = Box(3)
    return model.n * x
--
for x in xs:
    out.append(predict(x))
## the same item twice
boxes = [Box(1), Box(2)] * 3
for box in boxes:
    box.n = f(box.n)
## overlapping windows changed in place
a = np.arange(8.0)
windows = [a[i : i + 2] for i in range(7)]
for w in windows:
    w += f(w[0]) % 5
## a write ahead of the iteration
for i, x in enumerate(xs):
    xs[(i + 1) % 12] = f(x) % 50
## an element that is read twice
a = np.ones(3)
for i in xs:
    k = i % 3
    a[k] = f(a[k])
## a value that cannot travel
import threading
--
for x in xs:
    out.append((f(x), threading.Lock()))
## a value changed by a function after it is stored
def finish(row):
    row.append(1)
--
for x in xs:
    row = [f(x)]
    out.extend(row)
    finish(row)
## a row that is changed after an iterator has yielded it
def finish(row):
    row.append(1)
--
for x in xs:
    row = [f(x)]
    out.extend(iter([row]))
    finish(row)
## a value from an earlier iteration after all
for x in xs:
    if x % 5 == 0:
        base = f(x)
    try:
        y = g(base)
    except Exception:
        y = None
    out.append(y)
## a function that reads the loop variable later
for x in xs:
    h = lambda: x
    out.append((f(x), h))
after: out = [h() for _, h in out]
## items whose code reads carried state
jobs = [lambda: total + 1] * 4
for job in jobs:
    total += job()
## a queue that a helper extends
queue = [1, 2, 3]
def visit(y):
    if len(out) < 5:
        queue.append(y)
--
for x in queue:
    out.append(f(x) % 9)
    visit(out[-1])
## a temporary changed past a break
def grow(row):
    row.append(1)
--
for x in xs:
    row = [f(x)]
    total += f(x)
    if total > 30:
        break
    grow(row)
says: `row` after this line may have left the loop
## arithmetic under a setting of the user's
import contextlib, decimal
@contextlib.contextmanager
def rough():
    with decimal.localcontext() as context:
        context.prec = 2
        yield
--
for x in xs:
    y = decimal.Decimal(f(x))
    with rough():
        total += y
says: changes a setting
## a value that its context manager empties
import contextlib
@contextlib.contextmanager
def lent(x):
    yield (buffer := [f(x)])
    buffer.clear()
--
for x in xs:
    with lent(x) as buffer:
        out.extend(buffer)
## batches by slices
data = np.arange(50.0)
--
emb = None
for start in range(0, len(data), 8):
    batch = data[start : start + 8]
    e = np.tanh(batch)[:, None] * [1, 2]
    emb = e if emb is None else np.vstack([emb, e])
    if start % 16 == 0:
        print(f"{len(emb)}/{len(data)}", end="\r")
## a late change after a break could have come
log = []
def step(x):
    if x == 40:
        log.append(x)
    return x
--
for x in range(60):
    total += step(x)
    if total < 0:
        break
""")

#: A LoopError, with nothing applied.
REFUSED = parse(r"""
## groups that drawing ahead would empty
for k, group in itertools.groupby("aabbbc"):
    out.append(f(len(list(group))))
says: list(g)
## a recurrence
x = 1
for i in xs:
    x = f(x) % 97
    out.append(x)
says: line 4 cannot be split: `f(x)` depends on `x`
## the element before
a = np.ones(12)
for i in range(1, 12):
    a[i] = g(a[i - 1])
says: `g(a[i - 1])` depends on `a`
## work through an alias
a = np.ones(12)
before = a[:-1]
for i in range(1, 12):
    a[i] = g(before[i - 1])
says: shares data with `a`
## a list changed by a function
log = []
def step(x):
    log.append(x)
    return x
--
for x in xs:
    out.append(step(x))
says: line 3 cannot be split: it changes `log` out of sight
## a global that a function sets
calls = 0
def step(x):
    global calls
    calls += 1
    return calls
--
for x in xs:
    out.append(step(x))
says: `calls`
## an attribute changed by a method
class Model:
    calls = 0
    def predict(self, x):
        self.calls += 1
        return x
model = Model()
model.calls = 0
--
for x in xs:
    out.append(model.predict(x))
says: `model.calls`
## a class attribute
class Job:
    made = 0
    def __init__(self):
        Job.made += 1
--
for x in xs:
    total += Job().made
says: `Job.made`
## a closure's variable
def counter():
    n = 0
    def step():
        nonlocal n
        n += 1
        return n
    return step
step = counter()
--
for x in xs:
    out.append(step())
says: `step.n`
## a cached value that is changed
import functools
@functools.lru_cache
def bucket(k):
    return []
--
for x in xs:
    items = bucket(x % 2)
    items.append(x)
    out.append(len(items))
says: `bucket.results`
## a default argument
def step(x, seen=[]):
    seen.append(x)
    return len(seen)
--
for x in xs:
    out.append(step(x))
says: `step`
## an iterator that a function advances
ids = iter(range(100))
def label(x):
    return next(ids)
--
for x in xs:
    out.append(label(x))
says: `ids`
## an object through an item
boxes = [Box(n) for n in xs]
first = boxes[0]
--
for box in boxes:
    box.n = f(box.n + first.n)
says: `first.n`
## a stored scratch object
buffer = np.zeros(3)
for x in xs:
    buffer[:] = f(x)
    out.append(buffer)
flags: --private buffer
says: it keeps `buffer`
## an iterator that would lose items
it = iter(xs)
for x in it:
    if f(x) > 9:
        break
after: it = list(it)
says: `it`
## a generator that reads carried state
def until():
    while total < 50:
        yield 3
--
for x in until():
    total += f(x)
says: `total`
## a generator that changes what the workers read
state = Box(0)
def epochs():
    for i in range(6):
        state.n += 1
        yield i
--
for x in epochs():
    out.append(f(state.n))
after: del state
says: `state.n`
## a refilled item that is kept
def batches():
    buffer = np.zeros(3)
    for i in range(8):
        buffer[:] = i
        yield buffer
--
for batch in batches():
    f(1)
    total += batch
says: refills
## shared data that a function adds to
import nbpar
hits = nbpar.share(np.zeros(3))
def count(x):
    hits[x % 3] += 1
--
for x in xs:
    count(x)
says: `hits`
## a change that the notebook's line would see before it is undone
stack = []
def push(x):
    stack.append(x)
def pop():
    stack.pop()
--
for x in xs:
    push(x)
    out.extend(stack)
    pop()
says: `stack`
## work on carried state inside a context manager of the user's
import contextlib
@contextlib.contextmanager
def timer():
    yield
--
for x in xs:
    with timer():
        total += f(x)
        loud(total)
says: Use `total` after the `with`
## variables by computed name
for x in xs:
    globals()[f"v{x}"] = f(x)
says: `globals()`
""")

#: A LoopError after some iterations, which are taken back.
UNDONE = parse(r"""
## a seed in the worker for a shuffle in the notebook
idx = np.arange(9)
for s in xs:
    np.random.seed(s)
    np.random.shuffle(idx)
    out.append(f(s))
says: the seed from this line
## carried state that becomes an object which the workers read
base, current = [1], []
for x in xs:
    current.append(pow(len(base), 2))
    if x == 3:
        current = base
says: changes `base`, which the workers read
## an accumulator that starts as a notebook array
start = np.ones(3)
records = [{"x": x} for x in xs]
def scaled(x):
    return start * x if x else start
--
acc = None
for record in records:
    record["y"] = f(record["x"])
    y = scaled(record["x"])
    if acc is None:
        acc = y
    else:
        acc += y
says: `start`
## a handler for the notebook's own error
table = {}
for x in xs:
    try:
        table[x] = f(x)
        total += None if x == 5 else g(x)
    except TypeError:
        out.append(g(x))
says: this `except` cannot handle the TypeError
## state of every kind
class Meter:
    def note(self, y):
        self.n = Meter.last = y
meter, arr, counts = Meter(), np.zeros(12), Counter(a=1)
groups, recent = defaultdict(list), collections.deque([1], 3)
--
for x in xs:
    y = f(x)
    meter.note(y)
    try:
        arr[x] = y
        counts[y] += 1
        groups[x].append(y)
        recent.append(y)
        total += None if x == 5 else g(x)
    except TypeError:
        pass
after: last = hasattr(Meter, "last")
says: were undone. Move
## a context manager that would swallow the notebook's error
class Quiet:
    def __enter__(self): pass
    def __exit__(self, *error): return True
a = np.zeros(5)
--
for x in xs:
    with Quiet():
        a[x] = f(x)
says: this `with` cannot handle the IndexError
## a value that the notebook's last call changes
def stamp(row):
    row.append(total)
--
for x in xs:
    row = [f(x)]
    total += g(x)
    stamp(row)
    size = f(len(row))
says: its own copy
""")

FRAME = """
import pandas as pd
df = pd.DataFrame({"a": range(8), "s": list("abcdabcd"), "c": 0.0})
"""

PANDAS = parse(r"""
## iterrows with loc
for i, row in df.iterrows():
    df.loc[i, "c"] = g(row["a"])
    df.loc[i, "new"] = f(row.a)
## a column while the frame is written
i = 0
for v in df["a"]:
    df.loc[i, "a"] = f(v)
    i += 1
## itertuples
for row in df.itertuples():
    out.append(f(row.a))
## a cell from its own row
for i in df.index:
    df.at[i, "c"] = g(df.at[i, "a"])
## groupby
for key, part in df.groupby("s"):
    part = part.assign(z=f(part.a))
    out.append(part)
both = pd.concat(out)
## reading a frame
for x in xs:
    part = df[df.a > x % 4].copy()
    part["z"] = df.s.str.upper()
    out.append((part.a.mean(), df.loc[x % 8, "s"], len(df.query("a > @x"))))
## new columns
wide = pd.DataFrame()
for name in "xyz":
    wide[name] = f(df.a)
## bootstrap confidence interval
df = pd.DataFrame({"y": np.arange(30.0) % 7})
--
boot = np.empty(20)
for b in range(20):
    sample = df.sample(frac=1, replace=True, random_state=b)
    boot[b] = sample["y"].mean()
lo, hi = np.percentile(boot, [2.5, 97.5])
## z-scores of columns
df = pd.DataFrame({"a": range(8), "b": np.arange(8.0) ** 2})
--
for col in df.columns:
    df[col + "_z"] = (df[col] - df[col].mean()) / df[col].std()
## lag columns
df = pd.DataFrame({"x": range(8)})
--
for l in (1, 2, 3):
    df[f"l{l}"] = df["x"].shift(l)
## rolling columns by attribute
df = pd.DataFrame({"x": range(8)})
--
for w in (2, 3):
    df[f"m{w}"] = df.x.rolling(w).mean()
## a file for each group
for key in "abcd":
    df[df.s == key].to_csv(f"{key}.csv")
## frames changed in place
frames = [df.copy() for _ in range(3)]
for frame in frames:
    frame["z"] = f(frame.a)
""")

PLOTS = parse(r"""
## a grid of axes
import matplotlib.pyplot as plt
fig, axes = plt.subplots(2, 2)
--
for k, ax in enumerate(axes.flat):
    y = [f(k * v) for v in xs]
    ax.plot(xs, y)
    ax.set_title(f"k={k}")
after: out = [(a.get_title(), a.lines[0].get_ydata()) for a in axes.flat], ax is axes[1, 1]; plt.close("all")
## axes only
import matplotlib.pyplot as plt
fig, axes = plt.subplots(2, 2)
--
for ax in axes.flat:
    ax.set_xlabel("t")
after: out = [a.get_xlabel() for a in axes.flat]; plt.close("all")
""")

#: These need pandas, too.
PLOTS_NOTED = parse(r"""
## histograms of columns
import matplotlib.pyplot as plt, pandas as pd
df = pd.DataFrame({"a": range(8), "b": np.arange(8.0) ** 2})
--
for c in df:
    df[c].hist()
after: out = len(plt.gca().patches); plt.close("all")
## columns onto axes
import matplotlib.pyplot as plt, pandas as pd
df = pd.DataFrame({"a": range(8), "b": np.arange(8.0) ** 2})
fig, axes = plt.subplots(1, 2)
--
for ax, c in zip(axes.ravel(), df.columns):
    df[c].rolling(2).mean().plot(ax=ax, title=c)
after: out = [a.get_title() for a in axes]; plt.close("all")
""")

PANDAS_NOTED = parse(r"""
## a header unless the file is there
for i in range(6):
    part = df.assign(c=f(i))
    part.to_csv("all.csv", mode="a", header=not os.path.exists("all.csv"))
## a table that the first iteration starts
for i in range(6):
    part = df.assign(c=f(i))
    part.to_csv("all.csv", mode="w" if i == 0 else "a", header=i == 0)
## frames appended to one file
for x in xs:
    df.assign(z=f(x)).to_csv("all.csv", mode="a", header=False)
## a column that an earlier iteration made
for n in range(1, 4):
    df[f"d{n}"] = df[f"d{n - 1}" if n > 1 else "a"].diff()
""")

MODEL = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
data = torch.utils.data.TensorDataset(torch.randn(8, 3), torch.randn(8, 1))
"""

TORCH = parse(r"""
## evaluation
for x, y in data:
    with torch.no_grad():
        total += ((model(x) - y) ** 2).sum()
## a DataLoader
for x, y in torch.utils.data.DataLoader(data, batch_size=2):
    out.append(model(x).detach())
## a model for each setting
for lr in (0.1, 0.01, 0.001):
    torch.manual_seed(1)
    net = torch.nn.Linear(3, 1)
    opt = torch.optim.SGD(net.parameters(), lr)
    for x, y in data:
        opt.zero_grad()
        loss = (net(x) - y).pow(2).sum()
        loss.backward()
        opt.step()
    out.append(loss.item())
after: del opt
## a confusion matrix
model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(8, 3), torch.arange(8) % 2), 3)
--
model.eval()
cm, correct = torch.zeros(2, 2), 0
for xb, yb in loader:
    xb, yb = xb.to("cpu"), yb.to("cpu")
    with torch.no_grad():
        pred = model(xb).argmax(1)
    correct += (pred == yb).sum().item()
    for t, p in zip(yb, pred):
        cm[t.long(), p.long()] += 1
## eval of each model
models = [torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout()) for _ in range(3)]
--
for m in models:
    m.eval()
    with torch.no_grad():
        out.append(m(torch.ones(3)))
## saliency with a private model
images = torch.randn(4, 3)
--
for img in images:
    x = img.clone().requires_grad_()
    model.zero_grad()
    model(x).max().backward()
    out.append(x.grad.abs())
flags: --private model
after: del model
says: `model` stayed unchanged
## checkpoints
states = [{k: v + n for k, v in model.state_dict().items()} for n in range(6)]
--
for state in states:
    model.load_state_dict(state)
    out.append(model(data.tensors[0]).sum().item())
## eval of a model that is ready
model.eval()
--
for x, y in data:
    model.eval()
    out.append(model(x).item())
## a private model
for x, y in data:
    model.zero_grad()
    model(x).sum().backward()
    out.append(model.weight.grad.clone())
flags: --private model
after: del model
""")

TORCH_REFUSED = parse(r"""
## training
opt = torch.optim.SGD(model.parameters(), 0.1)
for x, y in data:
    opt.zero_grad()
    loss = (model(x) - y).pow(2).sum()
    loss.backward()
    opt.step()
says: `opt`
## a carried graph
for x, y in data:
    total += model(x).sum()
    out.append(1)
says: line 3 cannot be split: `total` would get a tensor with a grad_fn
## gradients that add up
for x, y in data:
    model(x).sum().backward()
says: `model
## training with a private optimizer
opt = torch.optim.SGD(model.parameters(), 0.1)
--
for x, y in data:
    opt.zero_grad()
    (model(x) - y).pow(2).sum().backward()
    opt.step()
flags: --private opt
says: would learn nothing
## eval in the body
m = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())
--
for x in torch.ones(4, 3):
    m.eval()
    out.append(m(x).tolist())
says: Call m.eval()
## saliency
images = torch.randn(4, 3)
--
for img in images:
    x = img.clone().requires_grad_()
    model.zero_grad()
    model(x).max().backward()
    out.append(x.grad.abs())
says: add --private model
## running statistics
norm = torch.nn.BatchNorm1d(3)
for i in range(4):
    out.append(norm(data.tensors[0] * i).sum().item())
says: `norm
""")
