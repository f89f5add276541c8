"""These tests check the shortcuts of a short map on warm workers: few messages, and one worker."""

import pytest

pytestmark = pytest.mark.local("A cluster's workers always begin and end in messages of their own.")

SETUP = """
    import contextlib, pathlib
    from nbpar.runtime.common.protocol import Kind
    from nbpar.runtime.pool.worker import Worker
    @contextlib.contextmanager
    def messages():
        sent, send = [], Worker.send
        Worker.send = lambda self, message: (sent.append(Kind(message.kind).name), send(self, message))
        try: yield sent
        finally: Worker.send = send
    def fewest_messages(call):
        "A worker that loses its CPU for a moment takes the long way, so this tries several times."
        found = []
        for _ in range(20):
            with messages() as sent: call()
            found.append(sent)
        return min(found, key=len)
    nbpar.spawn(int);
    """


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    return nb


def test_a_short_map_takes_one_message_for_each_worker_that_it_needs(nb):
    assert nb.eval("fewest_messages(lambda: nbpar.map(time.sleep, [0.003] * 2))") == ["CHUNK"] * 2
    assert nb.eval("fewest_messages(lambda: nbpar.map(lambda n: n + 1, range(9)))") == ["CHUNK"]


def test_items_that_were_quick_before_still_run_at_the_same_time(nb):
    nb.run("""
        def meet(name):
            if name:
                pathlib.Path(name).touch()
                while not (os.path.exists("a") and os.path.exists("b")): time.sleep(0.005)
            return name
        """)
    assert nb.eval("fewest_messages(lambda: nbpar.map(meet, ['', '']))") == ["CHUNK"]
    assert nb.eval("nbpar.map(meet, ['a', 'b'], timeout=15)") == ["a", "b"]


def test_a_short_map_still_warns_of_a_lost_write_and_forgets_it(nb):
    nb.run("seen = []\ndef note(n): seen.append(n); return len(seen)")
    for _ in range(3):
        reply = nb.run("nbpar.map(note, [0])")
        assert reply.result == [1]
        assert "`seen`" in reply.stderr


@pytest.mark.parametrize("first", ["None", "__import__('atexit').register(lambda: None)"])
def test_a_worker_that_has_ended_early_can_take_a_retry(nb, first):
    nb.run(f"""
        def work(n):
            if n == 0: {first}
            elif not os.path.exists("tried"):
                time.sleep(0.3); pathlib.Path("tried").touch(); os._exit(1)
            return n
        """)
    assert nb.eval("nbpar.map(work, range(2), retries=1)") == [0, 1]


@pytest.mark.parametrize("call", ["nbpar.map(lambda n: (fragile, n)[1], range(2))", "nbpar.spawn(lambda n: (fragile, n)[1])"])  # fmt: skip
def test_a_death_while_loading_is_no_items_fault(nb, call):
    nb.run("""
        code = "import os\\ntry: os.mkdir('died')\\nexcept OSError: pass\\nelse: os._exit(1)"
        class Fragile:
            def __reduce__(self): return exec, (code, {})
        fragile = Fragile()
        """)
    assert nb.eval(f"{call}, os.path.exists('died')") == ([0, 1], True)
