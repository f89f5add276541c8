"""This benchmark runs scikit-learn's grid search on 400 MiB, with nbpar's backend and with loky."""

from __future__ import annotations

import statistics

from kernels import fresh_kernel
from measure import Figures, PeakMemory
from targets import verdict

IMPORTS = """
    import gc, time, joblib, nbpar, numpy as np, pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV, ShuffleSplit
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer
    rng = np.random.default_rng(0)
    def search(backend):
        # Each fit takes a tenth of the rows. Its own copies would otherwise hide the backend's.
        splits = ShuffleSplit(3, train_size=0.1, test_size=0.02, random_state=0)
        grid = GridSearchCV(model, {"ridge__alpha": [0.1, 1, 10, 100]}, cv=splits, n_jobs=4, refit=False)
        began = time.perf_counter()
        with joblib.parallel_config(backend=backend):
            assert grid.fit(X, y).best_score_ > 0.99
        return time.perf_counter() - began
"""
#: Each entry has the code that makes the data, and the figure and ratio to loky's to stay within.
CASES = {
    "array": (
        """
        X = rng.random((1 << 19, 100))
        y, model = X[:, 0].copy(), make_pipeline(Ridge())
        """,
        ("seconds", 1.0),
    ),
    "frame with strings": (
        """
        X = pd.DataFrame(rng.random((1 << 19, 20))).add_prefix("x")  # The other 320 MiB are text.
        X["text"] = [f"{row:0632}" for row in range(len(X))]
        def lengths(texts): return texts.str.len().to_frame()
        columns = make_column_transformer((FunctionTransformer(lengths), "text"), remainder="passthrough")
        y, model = X["x0"].to_numpy(), make_pipeline(columns, Ridge())
        """,
        ("mib", 0.5),
    ),
}


def _measure(start: str, data: str, backend: str) -> tuple[Figures, Figures]:
    """Return the figures of a first and a second search. Memory counts from before the first."""
    with fresh_kernel(start, IMPORTS, data, "gc.collect()") as kernel, PeakMemory() as memory:
        found = []
        for _ in range(2):
            memory.peak = memory.before
            seconds = kernel.eval(f"search({backend!r})")
            found.append(Figures(seconds, (memory.peak - memory.before) / 2**20))
    return found[0], found[1]


def main(start: str, rounds: int) -> None:
    for name, (data, (figure, most)) in CASES.items():
        found: dict[str, list[tuple[Figures, Figures]]] = {"nbpar": [], "loky": []}
        for _ in range(rounds):
            for backend, rows in found.items():
                rows.append(_measure(start, data, backend))
        for at, state in enumerate(("cold", "warm")):
            print(f"\ngrid: 12 fits on a 400 MiB {name}, with 4 workers, {state}")
            medians = {}
            for backend, rows in found.items():
                columns = zip(*(row[at] for row in rows), strict=True)
                median = medians[backend] = Figures(*map(statistics.median, columns))
                print(f"  {backend:<8}{median.seconds:9.2f} s {median.mib:6.0f} MiB")
            ratio = getattr(medians["nbpar"], figure) / getattr(medians["loky"], figure)
            kind = {"seconds": "time", "mib": "memory"}[figure]
            print(f"  {kind} {ratio:.2f}x loky; {verdict(f'{most}x', ratio <= most)}", flush=True)


if __name__ == "__main__":
    main("template", 1)
