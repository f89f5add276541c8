"""What makes a warm run quick must never make it stale or wrong."""

import pytest
from support import marks

pytestmark = pytest.mark.once


def test_a_module_written_since_the_last_run_is_found(nb):
    nb.run(
        """
        import importlib.util
        sys.path.insert(0, folder := os.path.abspath("later"))
        def found(_): return importlib.util.find_spec("newcomer") is not None
        before = nbpar.map(found, range(2))
        os.mkdir(folder)
        open("later/newcomer.py", "w").close()
        after = nbpar.map(found, range(2))
        sys.path.remove(folder)
        """
    )
    assert nb.eval("before, after") == ([False] * 2, [True] * 2)


def test_reloading_a_library_replaces_the_workers(new_kernel):
    nb = new_kernel()
    nb.run(
        """
        import colorsys, importlib, os
        pid = lambda: nbpar.map(lambda _: os.getpid(), [0])
        first, second = pid(), pid()
        importlib.reload(colorsys)
        """
    )
    assert nb.eval("first == second != pid()")


def test_the_collector_is_left_as_it_was(nb):
    nb.run(
        """
        import gc, threading
        def state(_): return gc.isenabled()
        try: nbpar.map(state, [threading.Lock()])
        except nbpar.TransferError: pass
        on = nbpar.map(state, [0]), gc.isenabled()
        gc.disable()
        off = nbpar.map(state, [0]) and gc.isenabled()
        gc.enable()
        """
    )
    assert nb.eval("on, off") == (([True], True), False)


@pytest.mark.parametrize("send", ["", "data = nbpar.share(data)"])
def test_every_byte_of_a_large_unaligned_array_arrives(nb, send):
    nb.run(
        f"""
        import numpy as np, zlib
        data = np.frombuffer(np.random.default_rng(0).bytes((70 << 20) + 12345), np.uint8)[777:].copy()
        expected = zlib.crc32(data)
        {send}
        """
    )
    assert nb.eval("nbpar.map(lambda _: zlib.crc32(data), range(2)) == [expected] * 2")


def test_a_write_to_the_end_of_a_large_array_is_private_and_warned_of(nb):
    nb.run("import numpy as np\ndata = np.ones(64 << 20, np.uint8)")
    reply = nb.run("nbpar.map(lambda i: data.__setitem__(-5 - i, 7), range(2));")
    assert "changed their copies of `data`" in reply.stderr
    assert nb.eval("nbpar.map(lambda _: int(data.max()), range(2)), int(data.max())") == ([1, 1], 1)


@marks.pandas
def test_carrying_pandas_options_warns_of_nothing(nb):
    reply = nb.run(
        """
        import pandas as pd, warnings
        with warnings.catch_warnings(), pd.option_context("display.width", 51):
            warnings.simplefilter("always")
            widths = [nbpar.map(lambda _: pd.get_option("display.width"), [0]) for _ in range(2)]
        widths
        """
    )
    assert (reply.result, reply.stderr) == ([[51], [51]], "")


def test_a_hint_is_a_grey_line_and_not_an_error_stream(nb):
    reply = nb.run("%%nbpar\nfor i in range(3): pass")
    shown = [m["content"] for m in reply.messages if m["msg_type"] in ("stream", "display_data")]
    assert len(shown) == 1
    assert "ran the whole loop" in shown[0]["data"]["text/html"]


@pytest.mark.once
def test_reloads_that_leave_the_modules_in_their_order_are_seen(nb, tmp_path):
    for value in (1, 22):
        for name in ("left", "right"):
            (tmp_path / f"{name}.py").write_text(f"V = {value}")
        nb.run("import importlib, left, right\nimportlib.reload(left), importlib.reload(right)")
        assert nb.eval("nbpar.spawn(lambda _: left.V + right.V)") == [2 * value] * 2
    nb.run("del sys.modules['left'], sys.modules['right']")
