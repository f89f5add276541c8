"""This benchmark sends 256 MiB of Arrow and xarray data to 4 workers, beside numpy and loky.

Each worker reads all of the data. Private memory is read from /proc, so this needs Linux.
"""

from __future__ import annotations

import importlib.util
import statistics

from kernels import fresh_kernel
from measure import PeakMemory
from targets import verdict

PRELUDE = """
import loky, nbpar, numpy as np, pandas as pd, psutil, pyarrow as pa, pyarrow.compute as pc, time
def private(): return (info := psutil.Process().memory_info()).rss - info.shared
def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
def numbers(): return {f"c{i}": np.arange(4 << 20) * 0.5 + i for i in range(8)}
def strings(n): return pc.utf8_lpad(pa.array(np.arange(n)).cast("large_string"), 56, "x")
def in_parts(n, read): return [read(start, 1 << 16) for start in range(0, n, 1 << 16)]
def probe(data): return private()
def scan(data):
    read(data)
    return private()
nbpar.configure(workers=4, quiet=True)
"""
POLARS = "import polars as pl"
POLARS_READ = "in_parts(len(data), lambda *part: data.slice(*part).hash_rows().sum())"
#: Each case has an import, the data, and an expression that reads it with little working memory.
CASES = {
    "numpy": ("", "np.arange(32 << 20) * 0.5", "data.sum()"),
    "polars numbers": (POLARS, "pl.DataFrame(numbers())", POLARS_READ),
    "polars mixed": (
        POLARS,
        """pl.DataFrame({"text": strings(1_400_000)}).with_row_index("i").with_columns(
            list=pl.concat_list(["i"] * 6), struct=pl.struct(a="i", b=pl.col("text") + "y"),
            category=(pl.col("i") % 9).cast(pl.String).cast(pl.Categorical),
            enum=(pl.col("i") % 9).cast(pl.String).cast(pl.Enum(list("876543210"))))""",
        POLARS_READ,
    ),
    "pyarrow": ("", "pa.table(numbers())", "[pc.sum(column) for column in data.columns]"),
    "pandas strings": (
        "",
        "pd.DataFrame({'text': pd.array(strings(4 << 20), 'string[pyarrow]')})",
        "data.text.max()",
    ),
    "xarray": (
        "import xarray as xr",
        "xr.Dataset({name: ('t', values) for name, values in numbers().items()})",
        "data.sum(skipna=False)",
    ),
}
#: Each gives `each(f)`, which calls `f(data)` once in each of 4 workers.
TOOLS = {
    "nbpar": "def each(f): return nbpar.spawn(lambda _: f(data))",
    "loky": """
        def each(f):
            def slowly(data): return f(data), time.sleep(0.3 * (f is scan))
            return [found for found, _ in loky.get_reusable_executor(4).map(slowly, [data] * 4)]
        """,
}


def measure(start: str, tool: str, imports: str, data: str, read: str) -> tuple[float, ...]:
    """Return the seconds of the first and a later send, and the MiB a worker and the machine gain."""
    setup = f"{imports}\ndef read(data): return {read}\nwhole = {data}"
    with fresh_kernel(start, PRELUDE, TOOLS[tool], setup) as kernel:
        # A part of the data makes the workers import all that they will need.
        kernel.run("data = whole.head(200_000) if hasattr(whole, 'head') else whole[:200_000]")
        before = kernel.eval("each(scan); max(each(scan))")
        with PeakMemory() as memory:
            first = kernel.eval("data = whole; timed(lambda: each(probe))")
            rounds = 9 if tool == "nbpar" else 1
            again = kernel.eval(f"[timed(lambda: each(probe)) for _ in range({rounds})]")
            after = kernel.eval("max(each(scan))")
    return first, statistics.median(again), (after - before) / 2**20, memory.growth / 2**20


def main(start: str, _rounds: int) -> None:
    print("arrow: 256 MiB to 4 workers; seconds, and growth in MiB")
    print(f"  {'':<22}{'first':>8}{'again':>8}{'worker':>8}{'machine':>8}")
    again = {}
    for name, (imports, *case) in CASES.items():
        if imports and not importlib.util.find_spec(imports.split()[1]):
            print(f"  {name} needs requirements-libraries.txt")
            continue
        for tool in TOOLS if name in ("polars numbers", "pandas strings") else ["nbpar"]:
            first, again[name, tool], worker, machine = measure(start, tool, imports, *case)
            figures = f"{first:8.3f}{again[name, tool]:8.3f}{worker:8.0f}{machine:8.0f}"
            print(f"  {name:<16}{tool:<6}{figures}")
    for name in ("polars numbers", "polars mixed"):
        if seconds := again.get((name, "nbpar")):
            ratio = seconds / again["numpy", "nbpar"]
            print(f"  {name} again: {ratio:.2f}x numpy's time; {verdict('2x', ratio <= 2)}")
