"""This module lists the cases on which nbpar and its peers are compared.

In their code, `SCALE` multiplies the sizes, and `WORKERS` is the number of workers.
"""

from __future__ import annotations

from typing import NamedTuple

from tools import PEERS, SPAWNING


class Target(NamedTuple):
    """A limit on one of nbpar's figures, as a multiple of a peer's or of the data's size."""

    #: This is "seconds" or "mib".
    figure: str
    #: This is a size in MiB, or some tools, of which the best counts.
    against: int | tuple[str, ...]
    most: float


class Case(NamedTuple):
    """One timed call, with the code that sets it up and the code that checks its result."""

    name: str
    title: str
    setup: str
    call: str
    check: str
    targets: tuple[Target, ...]
    repeats: int = 1
    #: These tools are measured as well as the suite's.
    also: tuple[str, ...] = ()


class Suite(NamedTuple):
    """A list of cases that one kernel runs in turn."""

    imports: str
    #: If this is empty, the first case's time includes loading the tool.
    warm_up: str
    cases: tuple[Case, ...]
    tools: tuple[str, ...] = ("nbpar", *PEERS)


_FIRST = Case(
    "first",
    "First call with torch",
    "def work(i): return torch.full((8,), i).sum().item()",
    "pmap(work, range(WORKERS))",
    "result == [8 * i for i in range(WORKERS)]",
    (Target("seconds", ("loky",), 0.65), Target("mib", ("loky",), 0.4)),
)
_WARMED = _FIRST._replace(
    name="warmed", title="The same, 6 s after loading", targets=(Target("seconds", ("loky",), 0.1),)
)
_WARM = Case(
    "warm",
    "Warm call, 4 items",
    "def work(i): return i + 1\npmap(work, range(WORKERS))",
    "pmap(work, range(WORKERS * SCALE))",
    "result == list(range(1, WORKERS * SCALE + 1))",
    (Target("seconds", ("loky",), 1.0),),
    repeats=50,
)
_TINY = Case(
    "tiny",
    "200,000 tiny items",
    _WARM.setup,
    "pmap(work, range(200_000 * SCALE))",
    "result == list(range(1, 200_000 * SCALE + 1))",
    (Target("seconds", ("loky",), 1.0),),
    repeats=3,
)
_UNEVEN = Case(
    "uneven",
    "Uneven CPU-bound items",
    """
    import random
    def work(n):
        total = 0
        for i in range(n): total += i % 7
        return total
    sizes = [size * 100_000 for size in (1, 1, 2, 4, 12)] * 16 * SCALE
    random.Random(0).shuffle(sizes)
    pmap(work, [1] * WORKERS)
    """,
    "pmap(work, sizes)",
    "result == [n // 7 * 21 + sum(range(n % 7)) for n in sizes]",
    (Target("seconds", ("ceiling",), 1 / 0.95),),
    repeats=3,
    also=("ceiling",),
)
_ARRAY = Case(
    "array",
    "512 MiB array to all",
    "data = np.ones(SCALE << 27, np.float32)\ndef work(i, data): return float(data.max())",
    "pmap(work, range(WORKERS), data)",
    "result == [1] * WORKERS",
    (Target("seconds", ("joblib",), 1.0),),
)
_AGAIN = _ARRAY._replace(
    name="again",
    title="The same array again",
    setup="",
    targets=(Target("seconds", ("joblib",), 0.4),),
)
_TENSOR = _ARRAY._replace(
    name="tensor",
    title="512 MiB tensor to all",
    setup="data = torch.ones(SCALE << 27)\ndef work(i, data): return float(data.max())",
    targets=(
        Target("seconds", PEERS, 0.25),
        Target("seconds", SPAWNING, 0.25),
        Target("mib", 512, 1.15),
    ),
)
_RAGGED = Case(
    "ragged",
    "3,000 ragged tensors back",
    """
    data = None
    def rows(i): return 41 + i * 37 % 360
    def work(i): return torch.full((rows(i), 256), float(i))
    """,
    "pmap(work, range(3000 * SCALE))",
    "[(len(t), t[-1, -1]) for t in result] == [(rows(i), i) for i in range(3000 * SCALE)]",
    (Target("seconds", PEERS, 0.6), Target("mib", 646, 1.2)),
)
_SMALL = Case(
    "small",
    "20,000 small tensors to all",
    """
    data = [torch.ones(1024) for _ in range(20_000 * SCALE)]
    def work(i, data): return len(data) * float(data[i].max())
    """,
    "pmap(work, range(WORKERS), data)",
    "result == [20_000 * SCALE] * WORKERS",
    (Target("seconds", ("joblib",), 0.05),),
)

# The sleep makes every worker take an item, and so import the library.
_USE = "def use(i): return __import__('time').sleep(0.3) or len({}.ones(1))\nfor _ in range(2): pmap(use, range(WORKERS))"

SUITES = (
    Suite("import torch", "", (_FIRST,)),
    Suite("import torch", "time.sleep(6)", (_WARMED,), ("nbpar", "loky")),
    Suite("import numpy as np", _USE.format("np"), (_WARM, _TINY, _UNEVEN, _ARRAY, _AGAIN)),
    Suite("import torch", _USE.format("torch"), (_TENSOR, _RAGGED, _SMALL)),
)
CASES = {case.name: case for suite in SUITES for case in suite.cases}
