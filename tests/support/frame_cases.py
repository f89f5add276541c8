"""These are random pandas inputs and functions, on which `nbpar.apply` must agree with pandas."""

import copy
import warnings

import numpy as np
import pandas as pd
from hypothesis import assume
from hypothesis import strategies as st

import nbpar

_NUMBERS, _WORDS = [0, 1, 2, -7], ["a", "b", "", "é"]
_DATES = [pd.Timestamp("2020-01-01"), pd.Timestamp("2021-06-05 12:00"), None]
#: By dtype, the values to draw from. They are few, so that groups have several rows.
VALUES = {
    "int64": _NUMBERS,
    "uint8": [0, 1, 200],
    "float32": [0.5, 2.0, np.nan],
    "float64": [0.1, 2.0, np.nan],
    "bool": [True, False],
    "object": [*_WORDS, None, np.nan, float("nan")],
    "str": _WORDS,
    "string[python]": [*_WORDS, None],
    "string[pyarrow]": [*_WORDS, None],
    "Int64": [*_NUMBERS, None],
    "Float64": [0.5, None],
    "boolean": [True, False, None],
    "int32[pyarrow]": [*_NUMBERS, None],
    "datetime64[ns]": _DATES,
    "datetime64[ns, UTC]": _DATES,
    "timedelta64[ns]": [pd.Timedelta(1, "D"), None],
    "category": [*_WORDS, None],
    pd.CategoricalDtype([2, 1, 9], ordered=True): [1, 2, None],
    np.dtype(object): [1, "a", (1, 2), None, np.nan],
}


def _values(count, pool):
    return st.lists(st.sampled_from(pool), min_size=count, max_size=count)


@st.composite
def arrays(draw, count, dtype=None):
    dtype = draw(st.sampled_from(list(VALUES))) if dtype is None else dtype
    return pd.Series(draw(_values(count, VALUES[dtype])), dtype=dtype)


@st.composite
def indexes(draw, count):
    numbers, words = draw(_values(count, _NUMBERS)), draw(_values(count, _WORDS))
    choices = [
        pd.RangeIndex(count),
        pd.RangeIndex(2 * count, 0, -2, name="step"),
        pd.Index(numbers, dtype="int64", name="repeated"),
        pd.Index([f"r{n}" for n in range(count)]),
        pd.CategoricalIndex(words),
        pd.date_range("2020-01-01", periods=count, name="day"),
        pd.MultiIndex.from_arrays([words, numbers], names=["outer", None]),
    ]
    return choices[draw(st.integers(0, len(choices) - 1))]


_COUNTS = st.sampled_from([5, 12, 3, 9, 1, 0])


@st.composite
def series(draw):
    values = draw(arrays(count := draw(_COUNTS)))
    # pandas 2.0 first tries the function on all of these dates at once, and nbpar does not.
    assume(not (pd.__version__.startswith("2.0.") and values.dtype == "datetime64[ns, UTC]"))
    values.index, values.name = draw(indexes(count)), draw(st.sampled_from([None, "s", (1, 2)]))
    return values


@st.composite
def frames(draw, widths=(3, 2, 4, 1, 0), plain_columns=False):
    count, width = draw(_COUNTS), draw(st.sampled_from(widths))
    dtype = draw(st.one_of(st.none(), st.none(), st.sampled_from(list(VALUES))))
    columns = {f"c{n}": draw(arrays(count, dtype)) for n in range(width)}
    frame = pd.DataFrame(columns, index=range(count))
    frame.index = draw(indexes(count))
    if not plain_columns and draw(st.booleans()):
        frame.columns = draw(indexes(width))
    frame.attrs = draw(st.sampled_from([{}, {"unit": "m"}]))
    return frame


@st.composite
def groupings(draw):
    frame = draw(frames((3, 2, 4), plain_columns=True))
    outside = np.array(draw(_values(len(frame), [1.0, 2.0, np.nan])))
    ways = [{"by": "c0"}, {"by": ["c0"]}, {"by": ["c0", "c1"]}, {"by": outside}, {"level": 0}]
    way = ways[draw(st.integers(0, len(ways) - 1))]
    flags = ("sort", "dropna", "observed", "as_index", "group_keys")
    options = way | {flag: draw(st.booleans()) for flag in flags}
    selection = draw(st.sampled_from([None, None, "c1", ["c1"], ["c1", "c0"]]))

    def group(data):
        grouped = data.groupby(**options)
        return grouped if selection is None else grouped[selection]

    return frame, group


def describe(value):
    """Return a text that differs if anything about a function's argument does."""
    if isinstance(value, pd.DataFrame):
        columns = [describe(value.iloc[:, at]) for at in range(value.shape[1])]
        return repr((getattr(value, "name", "no name"), columns, value.attrs))
    if isinstance(value, pd.Series):
        # pandas' own `apply` leaves a row's `.array` stale, so the cells are not read from that.
        cells = [describe(value.iloc[at]) for at in range(len(value))]
        return repr((value.name, value.dtype, value.index.tolist(), value.index.names, cells))
    return "np.nan itself" if value is np.nan else f"{type(value).__name__} {value!r}"


def with_new_entry(part):
    part = part.copy()
    part["new"] = 1
    return part


def _size(value):
    return len(describe(value))


ANY_FUNCTIONS = [
    describe,
    lambda x: x,
    _size,
    lambda x: None,
    lambda x: [None, 1, 2.5][_size(x) % 3],
    lambda x: [_size(x), "a"],
    lambda x: (1,) * (_size(x) % 2 + 1),
    lambda x: {"n": _size(x)},
    lambda x: np.array([_size(x), 2]),
    lambda x: pd.Timestamp(_size(x)),
    lambda x: pd.Series({"n": _size(x), "t": "x"}),
    lambda x: pd.Series({"n": _size(x), "m": 0.5}, name="same"),
    lambda x: pd.Series({"n": _size(x), "m": [1, 0.5, None][_size(x) % 3]}),
    lambda x: pd.Series({_size(x) % 3: 1}),
]
PART_FUNCTIONS = [
    *ANY_FUNCTIONS,
    lambda part: part.iloc[0],
    lambda part: part.iloc[::-1],
    lambda part: part.head(1),
    lambda part: part.isna(),
    lambda part: part.reset_index(drop=True),
    lambda part: part if len(part) > 1 else None,
    with_new_entry,
]
FRAME_OPTIONS = [
    *[{"axis": 1}] * 4,
    {},
    {"axis": "columns", "result_type": "expand"},
    {"axis": 1, "result_type": "reduce"},
    {"axis": 1, "result_type": "broadcast"},
    {"axis": 0, "result_type": "expand"},
    {"axis": 1, "raw": True},
]


@st.composite
def calls(draw, kind):
    """Draw data, a way to group it, a function, and the keywords for `apply`."""
    if kind == "series":
        return draw(series()), lambda s: s, draw(st.sampled_from(ANY_FUNCTIONS)), {}
    function = draw(st.sampled_from(PART_FUNCTIONS))
    if kind == "frame":
        return draw(frames()), lambda f: f, function, draw(st.sampled_from(FRAME_OPTIONS))
    return *draw(groupings()), function, {}


def _assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, pd.DataFrame):
        assert got.columns.dtype == expected.columns.dtype
        pd.testing.assert_index_equal(got.columns, expected.columns)
    pd.testing.assert_index_equal(got.index, expected.index)
    assert getattr(got.index, "freq", None) == getattr(expected.index, "freq", None)
    assert (describe(got), got.attrs) == (describe(expected), expected.attrs)


def check(call, **options):
    """Assert that nbpar gives pandas' result, or fails if pandas does. Return whether it worked."""
    data, group, function, keywords = call
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas 2 deprecates some of these calls.
        try:
            expected = group(copy.deepcopy(data)).apply(function, **keywords)
        except Exception:
            try:
                nbpar.apply(group(data), function, **keywords, **options)
            except Exception:
                return False
            raise
        before = describe(data)
        _assert_same(nbpar.apply(group(data), function, **keywords, **options), expected)
    assert describe(data) == before
    return True
