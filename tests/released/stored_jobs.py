"""The jobs whose results release f333b78 stored in `stores`, and the checks on those results.

As a script, it checks the copy of `stores` that is in the working folder.
A store only resumes if its function is the same, so the jobs in this file must never change.
"""

import dataclasses
import fractions
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import nbpar
from nbpar import shard

ITEMS = 5
OFFSET = 10
#: A store compares compiled code, and this is the Python that compiled the stored jobs.
WRITTEN_BY = (3, 11)


@dataclasses.dataclass
class Point:
    x: int


def builtin_values(n):
    return {"sum": n + OFFSET, "text": "ß" * n, "set": {n}, "part": fractions.Fraction(n, 3)}


def arrays(n):
    return np.arange(n * 6.0).reshape(n, 6).T, torch.ones(n, dtype=torch.bfloat16), np.int16(n)


def own_classes(n):
    return Point(n), pd.DataFrame({"n": [n, -n]}), list(shard(range(n)))


def nbpar_objects(n):
    shared = nbpar.share([n, "a"]), nbpar.share({"n": n})
    return (
        *shared,
        nbpar.per_worker(dict),
        shard(range(3), shuffle=True),
        shard(Squares(), shuffle=True),
    )


def random_draws(n):
    return np.random.random(), torch.rand(()).item()


def interrupted(n):
    if n == 2 and "FAIL" in os.environ:
        raise KeyError(n)
    return n * n


def statistics(n):
    return nbpar.stats()


class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * index


def store(name, folder, **options):
    job = globals()[name]
    return nbpar.map(job, range(ITEMS), to=folder, workers=2, seed=3, quiet=True, **options)


def comparable(value):
    """Turn a result into plain data that `==` can compare."""
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        return str(value.dtype), value.tolist()
    if isinstance(value, pd.DataFrame):
        return value.to_dict()
    if hasattr(value, "total_bytes"):  # The figures differ from run to run, but not their names.
        return type(value), sorted(vars(value)), type(value.kernel), sorted(vars(value.kernel))
    if hasattr(value, "keys"):
        return type(value), {key: value[key] for key in value}
    if hasattr(value, "__len__") and not isinstance(value, str):
        return type(value), [comparable(part) for part in value]
    return value


def check(name, folder):
    expected = [comparable(result) for result in store(name, Path("fresh", name))]
    opened = nbpar.load(folder)
    assert opened.missing == ([2] if name == "interrupted" else [])
    for index in set(range(ITEMS)) - set(opened.missing):
        assert comparable(opened[index]) == expected[index], f"result {index} opens differently"

    before = {path: path.read_bytes() for path in folder.glob("*.data")}
    if_changed = "raise" if sys.version_info[:2] == WRITTEN_BY else "resume"
    resumed = store(name, folder, if_changed=if_changed)
    assert [comparable(result) for result in resumed] == expected, "it resumes differently"
    grown = sum(path.stat().st_size for path in folder.glob("*.data")) > sum(
        map(len, before.values())
    )
    assert grown == (name == "interrupted"), "resuming computed the wrong items"
    assert all(path.read_bytes().startswith(data) for path, data in before.items())


if __name__ == "__main__":
    for folder in sorted(Path("stores").iterdir()):
        print(folder.name)
        check(folder.name, folder)
