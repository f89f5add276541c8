"""These tests check what is seen in the input of a `Parallel` call. They start no process."""

import itertools

import pytest

pytest.importorskip("joblib")

from joblib import delayed

from nbpar.joblib_backend import inputs


def numbers():
    yield from range(3)


class Numbers:
    def __iter__(self):
        return self

    def __next__(self):
        raise StopIteration


@pytest.mark.parametrize(
    ("source", "count", "may_change"),
    [
        ("(x for x in range(5))", 5, False),
        ("(y for y in (x for x in {1: 2}.items()))", 1, False),
        ("(x for x in enumerate(zip('abc', range(9))))", 3, False),
        ("(x for x in itertools.product(enumerate('ab'), numbers()))", 6, False),
        ("(x for x in range(5) if x)", None, False),
        ("(x for x in range(5) for y in (0, 1))", None, False),
        ("(x for x in range(1 << 70))", None, False),
        ("(x for x in itertools.count())", None, False),
        ("(delayed(abs)(x, key=x + 1) for x in range(5))", 5, False),
        ("(delayed(abs)(str(x)) for x in range(5))", 5, True),
        ("(str(repr(x)) for x in range(5))", 5, True),
        ("numbers()", None, True),
        ("(x for x in enumerate(zip(range(9), numbers())))", None, True),
        ("(x for x in map(str, Numbers()))", None, True),
    ],
)
def test_an_input_is_surveyed_without_being_read(source, count, may_change):
    code = compile(source, __file__, "eval")
    tasks = eval(code, globals() | {"itertools": itertools, "delayed": delayed})
    assert (inputs.count(tasks), inputs.may_change_arguments(tasks)) == (count, may_change)
    assert count is None or len(list(tasks)) == count


@pytest.mark.parametrize(
    "source",
    [enumerate(range(6)), zip("abcdef", range(6), strict=True), itertools.product("ab", "abc")],
)
def test_what_has_been_read_is_not_counted(source):
    next(tasks := (x for x in source))
    assert inputs.count(tasks) in (5, None)
