"""These are the jobs of `tools/leak_trial.py`: harmless ones, and real leaks.

Each is a script that has `nbpar`, `np`, `os`, `time`, and these names:

- `pause(seconds)` sleeps, so that a job needs little CPU. It ends the job when the trial is over.
- `MANY` is a range of items that would take hours. A rise in such a run is continued furthest.
- `kept` is an empty list.

A script that defines `work` and calls nothing is run as `nbpar.map(work, MANY, workers=2)`.
"""

_FRAME = """
import pandas as pd
rng = np.random.default_rng(0)
frame = pd.DataFrame({"key": rng.integers(0, 1000, 200_000), "x": rng.random(200_000)})
"""
_POINTS = """
rng = np.random.default_rng(0)
X = rng.random((3000, 20)); y = (X[:, 0] + rng.random(3000) > 1).astype(int)
"""
_NET = """
import torch
def network():
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 8))
"""
_PLOT = """
import matplotlib; matplotlib.use("Agg")
import io, matplotlib.pyplot as plt
"""

HARMLESS = {
    "pandas groupby": _FRAME
    + "def work(i): pause(0.2); return frame.groupby('key').x.mean().max()",
    "pandas merge": _FRAME
    + "def work(i): pause(0.2); return len(frame.merge(frame[:500], on='key'))",
    "pandas csv files": _FRAME
    + """
frame[:30_000].to_csv("a.csv")
def work(i): pause(0.1); return pd.read_csv("a.csv").x.sum()""",
    "pandas parquet files": _FRAME
    + """
frame.to_parquet("a.parquet")
def work(i): pause(0.1); return pd.read_parquet("a.parquet").x.sum()""",
    "pandas strings": _FRAME
    + "def work(i): pause(0.2); return frame.key[:40_000].astype(str).str.zfill(9).nunique()",
    "pandas frames collected": _FRAME
    + """
def work(i): pause(0.15); return frame.assign(z=i)
pd.concat(nbpar.map(work, range(90), workers=2))""",
    "pandas imported by the first item": """
def work(i):
    import pandas as pd
    pause(0.1); return pd.Series(range(1000)).rolling(9).mean().sum()""",
    "sklearn forests": _POINTS
    + """
from sklearn.ensemble import RandomForestClassifier
def work(i): pause(0.4); return RandomForestClassifier(4).fit(X, y).score(X, y)""",
    "sklearn models collected": _POINTS
    + """
from sklearn.ensemble import ExtraTreesRegressor
def work(i): pause(0.4); return ExtraTreesRegressor(4).fit(X, X[:, 1])
nbpar.map(work, range(30), workers=2)""",
    "sklearn cross-validation": _POINTS
    + """
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
def work(i): pause(0.3); return cross_val_score(LogisticRegression(), X, y).mean()""",
    "sklearn k-means": _POINTS
    + """
from sklearn.cluster import KMeans
def work(i): pause(0.2); return KMeans(2 + i % 9, n_init=1).fit(X).inertia_""",
    "sklearn forest that grows in one item": _POINTS
    + """
from sklearn.ensemble import ExtraTreesRegressor
def work(i):
    forest = ExtraTreesRegressor(warm_start=True, max_features=1)
    for size in range(8, 400, 8):
        forest.set_params(n_estimators=size).fit(X, X[:, 1]); pause(0.2)""",
    "libraries imported one by one": """
import importlib
names = "scipy.stats pandas sklearn.svm matplotlib.figure scipy.signal pyarrow sklearn.ensemble".split()
def work(i): importlib.import_module(names[min(i // 2, 6)]); pause(0.2)
nbpar.map(work, MANY, workers=1)""",
    "scipy fft": """
from scipy import fft
def work(i): pause(0.15); return abs(fft.fft(np.ones(100_000 + 64 * i))).max()""",
    "scipy sparse solves": """
from scipy import sparse
from scipy.sparse.linalg import spsolve
def work(i):
    matrix = sparse.diags([1.0, 4.0, 1.0], [-1, 0, 1], (30_000, 30_000), format="csc")
    pause(0.2); return spsolve(matrix, np.ones(30_000))[0]""",
    "scipy optimiser": """
from scipy import optimize
def work(i): pause(0.1); return optimize.minimize(optimize.rosen, [i % 5, 0, 1]).fun""",
    "scipy images in slices of an array": """
from scipy import ndimage
scans = np.ones((64, 512, 1024))
def work(scan): pause(0.4); return ndimage.uniform_filter(scan).sum()
nbpar.map(work, scans, workers=4)""",
    "scipy images from a generator": """
from scipy import ndimage
def work(scan): pause(0.2); return ndimage.sobel(scan).sum()
for _ in nbpar.imap(work, (np.full((512, 1024), 1.0 * i) for i in MANY), workers=2): pass""",
    "torch inference": _NET
    + """
model = network()
def work(i):
    with torch.no_grad(): pause(0.1); return model(torch.ones(256, 256)).sum().item()""",
    "torch model for each item": _NET
    + """
def work(i):
    model = network(); optimiser = torch.optim.Adam(model.parameters())
    for _ in range(3): model(torch.ones(64, 256)).sum().backward(); optimiser.step()
    pause(0.3)""",
    "torch training in ranks": _NET
    + """
def train(rank):
    model = network(); optimiser = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in MANY:
        optimiser.zero_grad(); loss = model(torch.ones(128, 256)).mean(); loss.backward()
        optimiser.step(); kept.append(loss.item()); pause(0.1)
nbpar.spawn(train, workers=2)""",
    "torch DataLoader epochs": _NET
    + """
data = torch.utils.data.TensorDataset(torch.ones(2000, 256))
def train(rank):
    for _ in MANY:
        for batch in torch.utils.data.DataLoader(data, 200, num_workers=2): pause(0.1)
nbpar.spawn(train, workers=1)""",
    "torch tensors collected": _NET
    + """
def work(i): pause(0.15); return torch.ones(1 << 20)
nbpar.map(work, range(90), workers=2)""",
    "plots that are closed": _PLOT
    + """
def work(i):
    figure, axes = plt.subplots(); axes.plot(range(99)); figure.savefig(io.BytesIO())
    plt.close(figure); pause(0.3)""",
    "plots of images that are closed": _PLOT
    + """
def work(i):
    plt.imshow(np.ones((500, 500))); plt.savefig(f"{i % 4}.png"); plt.close(); pause(0.3)""",
    "plots returned as pixels": _PLOT
    + """
def work(i):
    figure = plt.figure(); figure.canvas.draw(); pixels = np.array(figure.canvas.buffer_rgba())
    plt.close(figure); pause(0.1); return pixels
list(nbpar.imap(work, range(120), workers=2))""",
    "memmap read": """
with open("big", "wb") as file: file.truncate(600 << 20)
data = np.memmap("big", mode="r")
def work(i): pause(0.04); return int(data[i << 21 : (i + 1) << 21 : 512].sum())
nbpar.map(work, range(300), workers=2, max_memory="200MB")""",
    "memmap written": """
np.lib.format.open_memmap("out.npy", "w+", "u1", (300, 1 << 20)).flush()
def work(i):
    if not kept: kept.append(np.load("out.npy", mmap_mode="r+"))
    kept[0][i] = 1; pause(0.04)
nbpar.map(work, range(300), workers=2, max_memory="200MB")""",
    "shared array read a part at a time": """
data = np.ones((300, 1 << 17))
def work(i): pause(0.04); return data[i].sum()
nbpar.map(work, range(300), workers=2, max_memory="500MB")""",
    "arrays kept from imap": """
def work(i): pause(0.12); return np.ones(1 << 19)
kept += nbpar.imap(work, range(100), workers=2)""",
    "arrays from an executor": """
def work(i): pause(0.12); return np.ones(1 << 18)
with nbpar.Executor(2) as executor: kept += executor.map(work, range(100))""",
    "results written to a store": """
def work(i): pause(0.1); return np.ones(1 << 17)
nbpar.map(work, range(130), workers=2, to="results")""",
    "bounded cache": """
import functools
@functools.lru_cache(12)
def load(i): return np.ones(1 << 19)
def work(i): pause(0.3); return load(i).sum()""",
    "cache that the run is too short to fill": """
def work(i): kept.append(np.ones(1 << 18)); pause(0.1)
nbpar.map(work, range(70), workers=1)""",
    "items that build up and then free": """
def work(i):
    parts = []
    for _ in range(45): parts.append(np.ones(1 << 19)); pause(0.1)""",
    "a file kept open for each of 40 shards": """
def work(i):
    if len(kept) < 40: kept.append(open(os.devnull))
    pause(0.12)""",
    "a subprocess for each item": """
import subprocess, sys
def work(i): subprocess.run([sys.executable, "-SIc", "pass"]); pause(0.2)""",
    "many short runs whose results are kept": """
def work(i): pause(0.2); return np.ones(1 << 19)
for _ in MANY: kept += nbpar.map(work, range(2), workers=2)""",
}

_MEMORY, _DESCRIPTORS = "Memory keeps climbing in worker", "keep climbing in worker"

#: Each leak has the words that its warning must contain.
LEAKS = {
    "arrays appended to a list": (
        _MEMORY,
        "def work(i): kept.append(np.ones(1 << 18)); pause(0.1)",
    ),
    "frames kept by name": (
        _MEMORY,
        _FRAME + "def work(i): kept.append(frame.copy()); pause(0.15)",
    ),
    "cache with no bound": (
        _MEMORY,
        """
import functools
@functools.cache
def load(i): return os.urandom(1 << 20)
def work(i): load(i); pause(0.05)""",
    ),
    "plots that are never closed": (
        _MEMORY,
        _PLOT
        + """
def work(i): plt.figure(figsize=(12, 9)).canvas.draw(); pause(0.2)""",
    ),
    "losses kept with their graphs": (
        _MEMORY,
        _NET
        + """
def train(rank):
    model, total = network(), 0
    for _ in MANY: total += model(torch.ones(512, 256)).mean(); pause(0.07)
nbpar.spawn(train, workers=1)""",
    ),
    "slow leak under max_memory": (
        _MEMORY,
        """
def work(i): kept.append(os.urandom(400_000)); pause(0.1)
nbpar.map(work, range(2000), workers=1, max_memory="300MB")""",
    ),
    "leak under large temporaries": (
        _MEMORY,
        """
def work(i):
    scratch = np.ones((1 + i % 5) << 21); kept.append(np.ones(1 << 20)); pause(0.4)""",
    ),
    "leak in an executor": (
        _MEMORY,
        """
def work(i): kept.append(np.ones(1 << 19)); pause(0.1)
with nbpar.Executor(1) as executor:
    for i in MANY: executor.submit(work, i).result()""",
    ),
    "leak in a worker's subprocess": (
        _MEMORY,
        """
import subprocess, sys
code = "import sys; print(len([b'x' * (3 << 20) for line in sys.stdin]))"
def work(i):
    if not kept: kept.append(subprocess.Popen([sys.executable, "-c", code], stdin=-1, bufsize=0))
    kept[0].stdin.write(b"\\n"); pause(0.1)
nbpar.map(work, MANY, workers=1)""",
    ),
    "leak in the notebook": (
        "Memory keeps climbing in the notebook",
        """
def work(i): pause(0.1)
for _ in nbpar.imap(work, MANY, workers=1): kept.append(np.ones(1 << 19))""",
    ),
    "files that are never closed": (
        _DESCRIPTORS,
        "def work(i): kept.append(open(os.devnull)); pause(0.05)",
    ),
    "databases that are never closed": (
        _DESCRIPTORS,
        """
import sqlite3
def work(i): kept.append(sqlite3.connect(f"{i % 9}.db")); pause(0.1)""",
    ),
}
