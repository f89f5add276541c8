"""These tests check that a shared list, dict or generator reads as the original does."""

import collections
import copy
import datetime
import pickle
from pathlib import PurePosixPath

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbpar

ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()

KEYS = st.recursive(
    ATOMS | st.binary() | st.dates() | st.datetimes() | st.uuids() | st.fractions(),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3),
    max_leaves=4,
)

VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner) | st.dictionaries(ATOMS, inner), max_leaves=6
)


@settings(max_examples=40)
@given(st.lists(VALUES), st.slices(8))
def test_a_shared_list_reads_as_the_list(items, part):
    shared = nbpar.share(iter(items))
    assert list(shared) == items
    assert [shared[i] for i in range(-len(items), 0)] == items
    assert list(shared[part][::-1]) == items[part][::-1]
    with pytest.raises(IndexError):
        shared[len(items)]


@settings(max_examples=40)
@given(st.dictionaries(KEYS, VALUES), st.lists(KEYS))
def test_a_shared_dict_reads_as_the_dict(items, others):
    shared = nbpar.share(items)
    assert list(shared.items()) == list(items.items())
    for key in [*items, *others]:
        assert (key in shared, shared.get(key, "no")) == (key in items, items.get(key, "no"))


def test_equal_keys_of_other_types_are_found():
    noon = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.timezone.utc)
    shared = nbpar.share({1: "one", ("a", 2): "pair", noon: "noon", PurePosixPath("a/b"): "path"})
    elsewhere = noon.astimezone(datetime.timezone(datetime.timedelta(hours=2)))
    keys = [1.0, True, np.int64(1), (np.str_("a"), 2.0), elsewhere, PurePosixPath("a//b")]
    assert [shared[key] for key in keys] == ["one"] * 3 + ["pair", "noon", "path"]
    with pytest.raises(KeyError):
        shared[object()]
    with pytest.raises(nbpar.TransferError, match="could not look up its key"):
        nbpar.share({object(): 1})


def test_a_defaultdict_and_a_counter_keep_their_defaults():
    lists = nbpar.share(collections.defaultdict(list, a=[1]))
    assert (lists["a"], lists["b"], len(lists)) == ([1], [], 1)
    assert nbpar.share(collections.Counter("aab"))["z"] == 0


@pytest.mark.parametrize("size", [3, 100_000, 2_500_000])
def test_items_are_copies_at_every_size(size):
    shared = nbpar.share([{"tags": [], "x": np.arange(size)}, {"x": np.ones(1)}])
    item = shared[0]
    item["tags"].append(1)
    item["x"] += 1
    assert shared[0]["tags"] == []
    assert np.array_equal(shared[0]["x"], np.arange(size))
    del shared
    assert np.array_equal(item["x"], np.arange(size) + 1)


def test_changing_raises_and_says_what_to_do():
    items, table = nbpar.share([1, 2]), nbpar.share({"a": 1})
    for change in (
        lambda: items.append(3),
        lambda: items.__setitem__(0, 3),
        lambda: items.sort(),
        lambda: table.update(b=2),
        lambda: table.__delitem__("a"),
    ):
        with pytest.raises(TypeError, match=r"read-only.*nbpar\.share"):
            change()
    assert (items, table) == ([1, 2], {"a": 1})


@pytest.mark.parametrize("protocol", [2, 5])
def test_stock_pickle_saves_a_copy(protocol):
    both = nbpar.share([1, "two", 3])[1:], nbpar.share({"a": [1]})
    assert pickle.loads(pickle.dumps(both, protocol)) == (["two", 3], {"a": [1]})
    assert copy.deepcopy(both) == both


def test_a_generators_own_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        nbpar.share(1 // n for n in (1, 0))
