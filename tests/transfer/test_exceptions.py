"""These tests check that an exception can be shown after its trip, as it could before."""

import pickle
import sys

import pytest
from support import marks

from nbpar.runtime.common.options import OptionError

SETUP = """
    import io, json, pickle, sqlite3, threading, traceback, urllib.error
    class Held(Exception):
        def __init__(self): self.db = sqlite3.connect(":memory:")
        def __str__(self): return f"{self.db.total_changes} changes"
    class Slotted(Exception):
        __slots__ = ("code",)
        def __init__(self): self.code = 3
        def __str__(self): return f"code {self.code}"
    class Forwarding(Exception):
        def __getattr__(self, name): return getattr(vars(self)["held"].db, name)
    class Broken(Exception):
        def __reduce__(self): return int, ("x",)
    def having(error, **attributes):
        vars(error).update(attributes)
        return error
    def chain(depth):
        return having(KeyError(depth), cause=chain(depth - 1) if depth else None)
    def fail(_): raise make()
    """
GROUPS = [pytest.mark.full, pytest.mark.skipif(sys.version_info < (3, 11), reason="needs groups")]


@pytest.mark.once
@pytest.mark.parametrize(
    "error",
    [
        "Held()",
        marks.full("urllib.error.HTTPError('u', 404, 'gone', {}, io.BufferedReader(io.BytesIO()))"),
        marks.full("Slotted()"),
        marks.full("Broken('text')"),
        marks.full("having(Forwarding('text'), held=Held())"),
        marks.full("having(json.JSONDecodeError('m', 'doc', 1), __notes__=['a note'])"),
        marks.full("chain(30)"),
        pytest.param("ExceptionGroup('both', [Held(), Slotted()])", marks=GROUPS),
    ],
)
def test_an_exception_shows_the_same_whether_collected_or_returned(nb, error):
    nb.run(SETUP)
    cell = f"""
        make = lambda: {error}
        [collected], [returned] = nbpar.map(fail, [0], errors="collect"), nbpar.map(lambda _: make(), [0])
        [twice] = nbpar.map(lambda error: error, [returned])
        def shown(error): return "".join(traceback.format_exception(type(error), error, None))
        want = make()
        [
            (isinstance(got, type(want)), str(got) == str(want), shown(want).split()[-1] in shown(got), bool(repr(got)))
            for got in (collected, returned, twice)
        ]
        """
    assert nb.eval(cell) == [(True,) * 4] * 3


@pytest.mark.once
@pytest.mark.full
def test_a_raised_exception_that_lost_a_part_shows_its_text_and_can_be_saved(nb):
    nb.run(SETUP)
    assert nb.fail("make = Held\nnbpar.map(fail, [0])", "Held").message == "0 changes"
    assert nb.eval("str(pickle.loads(pickle.dumps(sys.last_value)))") == "0 changes"


@pytest.mark.once
@pytest.mark.full
def test_only_the_part_of_an_attribute_that_cannot_be_sent_is_replaced(nb):
    nb.run(SETUP)
    cell = "nbpar.map(lambda _: having(KeyError(), facts={'n': 1, 'held': [threading.Lock()]}), [0])[0].facts"
    assert nb.eval(cell) == {"n": 1, "held": ["<lock that was not sent>"]}


def test_an_option_error_can_be_pickled():
    error = OptionError("workers", "a count", "4", -2)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), vars(copy)) == (str(error), vars(error))
