"""This benchmark times `nbpar.apply` beside pandas, pandarallel and joblib, with 2 workers.

The ceiling is what two bare processes reach. Each builds its half of the data beforehand and runs
pandas' own `apply` on it, and nothing is sent or combined. pandarallel is left out unless it is
installed, and it needs pandas 2: ``pip install pandarallel "pandas<3"``.
"""

from __future__ import annotations

import importlib.util
import statistics
import textwrap
from importlib.metadata import version

from kernels import fresh_kernel
from measure import PeakMemory
from rounds import bare_seconds, ratio
from targets import verdict

DATA = """
import gc, time, numpy as np, pandas as pd
def make(n):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((n, 40))).add_prefix("x")
    return frame.assign(
        key=rng.permutation(n) % (n // 50),
        name=[f"customer number {i}" for i in range(n)],
        kind=pd.Categorical(rng.choice(list("abc"), n)),
        day=pd.Timestamp("2020") + pd.to_timedelta(np.arange(n), "min"),
    )
def score(row):
    return sum(i * i % 7 for i in range(800)) * row["x0"] + len(row["name"])
def summary(group):
    return (group["x0"] * group["x1"]).sort_values().diff().abs().max() + group["name"].str.len().sum()
def groups(frame): return frame.groupby("key")[list(frame.columns.drop("key"))]
"""
#: Each tool has its set-up, and then its way to apply `score` to rows and `summary` to groups.
TOOLS = {
    "pandas": ("", "df.apply(score, axis=1)", "groups(df).apply(summary)"),
    "nbpar": (
        "import nbpar; nbpar.configure(workers=2, quiet=True)",
        "nbpar.apply(df, score, axis=1)",
        "nbpar.apply(groups(df), summary)",
    ),
    "pandarallel": (
        "from pandarallel import pandarallel; pandarallel.initialize(nb_workers=2, verbose=0)",
        "df.parallel_apply(score, axis=1)",
        "groups(df).parallel_apply(summary)",
    ),
    "joblib": (
        """
        from joblib import Parallel, delayed
        def each(function, parts): return Parallel(2)(delayed(function)(part) for part in parts)
        def eighths(df): return [df[at : at + len(df) // 8] for at in range(0, len(df), len(df) // 8)]
        """,
        "pd.concat(each(lambda part: part.apply(score, axis=1), eighths(df)))",
        "pd.Series(each(summary, (group for _, group in groups(df))))",
    ),
}
CASES = {"rows": "200,000 rows", "groups": "4,000 groups"}
ROWS = 200_000
LEAST_SHARE, MOST_MEMORY = 0.9, 1.3


def _measure(start: str, setup: str, call: str) -> tuple[float, float, float]:
    """Return the seconds of a call on warm workers, its memory in frames, and the result's sum."""
    warm_up = f"df = make(2000)\n{call};"
    with fresh_kernel(start, DATA, textwrap.dedent(setup), warm_up, f"df = make({ROWS})") as kernel:
        size = kernel.eval("gc.collect(); int(df.memory_usage(deep=True).sum())")
        with PeakMemory() as memory:
            timed = f"began = time.perf_counter()\nresult = {call}\ntime.perf_counter() - began"
            seconds = kernel.eval(timed)
        return seconds, memory.growth / size, kernel.eval("round(float(result.sum()), 3)")


def main(start: str, rounds: int) -> None:
    tools = {name: tool for name, tool in TOOLS.items() if importlib.util.find_spec(name)}
    for at, case in enumerate(CASES.values(), 1):
        found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in tools}
        ceiling = []
        for _ in range(rounds):
            for name, tool in tools.items():
                found[name].append(_measure(start, tool[0], tool[at]))
                if name == "nbpar":  # The machine's speed drifts, so these two are neighbours.
                    half = f"{DATA}\ndf = make({ROWS // 2})"
                    ceiling.append(bare_seconds(2, half, TOOLS["pandas"][at]))
        assert len({total for rows in found.values() for *_, total in rows}) == 1
        print(f"\napply: {case}, pandas {version('pandas')}; memory growth is in frames")
        print(f"  {'ceiling':<12}{statistics.median(ceiling):7.2f} s")
        for name, rows in found.items():
            seconds, growths, _ = zip(*rows, strict=True)
            (share, text), growth = ratio(ceiling, seconds), statistics.median(growths)
            line = f"  {name:<12}{statistics.median(seconds):7.2f} s, {text} the ceiling's speed"
            print(f"{line}, memory {growth:.2f}x", flush=True)
            if name == "nbpar":
                print(f"    speed {verdict(f'{LEAST_SHARE}x', share >= LEAST_SHARE)}")
                print(f"    memory {verdict(f'{MOST_MEMORY}x', growth < MOST_MEMORY)}")
