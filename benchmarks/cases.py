"""What is measured. Every peer defines `pmap(fn, items)` on 4 workers."""

from __future__ import annotations

from typing import NamedTuple

PEERS = {
    "nbpar": """
        %load_ext nbpar
        import nbpar
        def pmap(fn, items): return nbpar.map(fn, items, workers=4)
        """,
    "joblib": """
        from joblib import Parallel, delayed
        def pmap(fn, items): return Parallel(n_jobs=4)(delayed(fn)(item) for item in items)
        """,
    "loky": """
        from loky import get_reusable_executor
        def pmap(fn, items):
            chunk = max(1, len(items) // 64)
            return list(get_reusable_executor(4, timeout=300).map(fn, items, chunksize=chunk))
        """,
}


class Case(NamedTuple):
    title: str
    imports: str
    #: Run before measuring. With none, loading the tool is part of what is measured.
    warm_up: str
    setup: str
    call: str
    check: str
    #: "time" or "memory", against a peer or a size in MiB, and the largest ratio allowed.
    targets: tuple[tuple[str, str | int, float], ...] = ()
    repeats: int = 1


# The sleep makes all four workers take an item, and so import torch.
WARM_TORCH = "for _ in range(2): pmap(lambda i: time.sleep(1) or torch.ones(1).item(), range(4))"

CASES = {
    "first": Case(
        "first call, right after loading; the workers use torch",
        "import torch",
        "",
        "def work(i): return torch.full((8,), i).sum().item()",
        "pmap(work, range(4))",
        "result == [0, 8, 16, 24]",
        (("time", "loky", 0.65), ("memory", "loky", 0.4)),
    ),
    "tensor": Case(
        "a 512 MiB tensor to four warm workers, each of which reads all of it",
        "import torch",
        WARM_TORCH,
        "data = torch.ones(128 << 20)\ndef work(i): return data.max().item()",
        "pmap(work, range(4))",
        "result == [1] * 4",
        (("time", "joblib", 0.1), ("memory", 512, 1.15)),
    ),
    "warm": Case(
        "a warm call with 4 trivial items",
        "",
        "pmap(time.sleep, [0.5] * 4)",
        "def work(i): return i + 1",
        "pmap(work, range(4))",
        "result == [1, 2, 3, 4]",
        repeats=200,
    ),
    "tiny": Case(
        "200,000 trivial items; loky's are chunked by hand",
        "",
        "pmap(time.sleep, [0.5] * 4)",
        "def work(i): return i + 1",
        "pmap(work, range(200_000))",
        "result == list(range(1, 200_001))",
        repeats=3,
    ),
}
