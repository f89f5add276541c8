"""These tests check that a long `.partial` works as the dict that it stands for."""

import copy
import json
import operator
import pickle
import tracemalloc

import pytest

from nbpar.runtime.run import partial

BLOCKS = {9: ["c", "d"], 2: ["a", "b"]}
PLAIN = {2: "a", 3: "b", 9: "c", 10: "d"}
USES = """
    len(d); list(d); list(reversed(d)); list(d.items()); list(d.values()); bool(d); max(d)
    d[3]; d[3.0]; d[4]; d[0]; d[-1]; d['x']; d[[]]; d[2**61 + 2]; d.get(11, 0); 9 in d; None in d
    d == PLAIN; PLAIN == d; d != PLAIN; PLAIN != d; d == {2: 'a'}; d.keys() - {2}; isinstance(d, dict)
    dict(d); {**d}; d | {1: 1}; {3: 1, 0: 0} | d; d.copy(); copy.copy(d); copy.deepcopy(d)
    json.dumps(d); json.dumps(d, indent=1); json.dumps([d], sort_keys=True); pickle.dumps(d)[:0]
    type(pickle.loads(pickle.dumps(d))); pickle.loads(pickle.dumps(d))
    d.pop(3); d.pop(4, 0); d.popitem(); d.clear(); d.update({0: 0}); d.setdefault(5, 1)
    operator.setitem(d, 9, 0); operator.delitem(d, 2); operator.ior(d, {4: 4})
"""


def outcome(use, d):
    names = {"copy": copy, "json": json, "operator": operator, "pickle": pickle}
    try:
        return eval(use, {"d": d, "PLAIN": PLAIN, **names}), list(d.items())
    except (KeyError, TypeError) as error:
        return type(error)


def test_a_long_partial_does_what_a_dict_does(monkeypatch):
    assert type(partial.of_blocks(BLOCKS)) is dict
    monkeypatch.setattr(partial, "_SHORT", 3)
    assert repr(partial.of_blocks(BLOCKS)) == "{2: 'a', 3: 'b', 9: 'c', ... and 1 more}"
    for use in USES.strip().replace("\n", ";").split(";"):
        assert outcome(use.strip(), partial.of_blocks(BLOCKS)) == outcome(
            use.strip(), dict(PLAIN)
        ), use


def test_pandas_reads_a_long_partial(monkeypatch):
    pandas = pytest.importorskip("pandas")
    monkeypatch.setattr(partial, "_SHORT", 3)
    assert pandas.Series(partial.of_blocks(BLOCKS)).to_dict() == PLAIN


def test_a_million_results_take_no_more_memory():
    results = [None] * 1_000_000
    tracemalloc.start()
    try:
        found = partial.of_blocks({0: results})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(found) == 1_000_000
    assert peak < 100_000
