"""These tests check that the input of an imap does not hold back its results."""

import pytest
from support.kernel import wait_until

pytestmark = pytest.mark.once
READERS = "import threading; sum(t.name == 'nbpar-input' for t in threading.enumerate())"


@pytest.mark.cluster_sample
def test_the_input_can_be_fed_from_the_results(nb):
    nb.run(
        """
        import queue
        todo, seen = queue.Queue(), []
        todo.put(1)
        for n in nbpar.imap(lambda n: time.sleep(0.1) or n, iter(todo.get, None)):
            seen.append(n)
            todo.put(n + 1 if n < 3 else None)
        """
    )
    assert nb.eval("seen") == [1, 2, 3]
    wait_until(lambda: nb.eval(READERS) == 0)


def test_an_input_that_waits_may_refill_its_item_and_raise(nb):
    nb.run(
        """
        import decimal
        def rows():
            row = [0]
            for row[0] in range(5):
                time.sleep(0.005)
                yield row
            raise KeyError(decimal.getcontext().prec)
        seen = []
        """
    )
    reply = nb.fail(
        "with decimal.localcontext(decimal.Context(7)): seen += nbpar.imap(sum, rows())", "KeyError"
    )
    assert (nb.eval("seen"), reply.message.strip()) == ([0, 1, 2, 3, 4], "7")


def test_closing_does_not_wait_for_a_blocked_input(nb):
    nb.run(
        """
        import threading
        go = threading.Event()
        def items():
            yield -1
            go.wait()
        results = nbpar.imap(abs, items())
        assert next(results) == 1
        results.close()
        """
    )
    assert nb.eval(READERS) == 1
    nb.run("go.set()")
    wait_until(lambda: nb.eval(READERS) == 0)


def test_other_inputs_stay_in_the_callers_thread(nb):
    nb.run(
        """
        import sqlite3, threading
        db = sqlite3.connect(":memory:")
        def polled():
            for n in range(3):
                time.sleep(0.001)
                yield db.execute("select ?", [n]).fetchone()
        def threads():
            yield threading.current_thread().name
        """
    )
    assert nb.eval("list(nbpar.imap(sum, polled()))") == [0, 1, 2]
    assert nb.eval("db.close(); list(nbpar.imap(str, threads()))") == ["MainThread"]


def test_an_input_that_shares_a_file_with_the_reader_is_not_disturbed(nb):
    nb.run(
        """
        with open("data", "wb") as file: file.write(bytes(range(200)))
        def read(at): file.seek(at); time.sleep(0.01); return file.read(1)[0]
        with open("data", "rb") as file:
            seen = [(n, read(100))[0] for n in nbpar.imap(int, map(read, range(12)))]
        """
    )
    assert nb.eval("seen") == list(range(12))


def test_a_range_may_be_too_long_for_len(nb):
    assert nb.eval("next(nbpar.imap(abs, range(-5, 10**20)))") == 5
    assert nb.eval("nbpar.map(max, range(10**20), [1, 0, 0])") == [1, 1, 2]
