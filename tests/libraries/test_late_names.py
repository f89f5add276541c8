"""These tests check that a worker gets a variable whose name is only known at run time."""

import pytest

pytestmark = pytest.mark.once
NOTEBOOK = """
    import pickle, threading
    class Trap:
        def __reduce__(self): touched.append(1); raise RuntimeError
    class Sample:
        def value(self): return K
    K, touched, unused, lock = 5, [], Trap(), threading.Lock()
    part_0, part_1 = [1], [2]
    pickles = [pickle.dumps(Sample())] * 2
"""


@pytest.mark.parametrize(
    "expression",
    [
        pytest.param("pickle.loads(pickles[n]).value()", marks=pytest.mark.cluster_sample),
        "globals()[f'part_{n}']",
        "globals().get('part_%d' % (n + 1)), 'part_%d' % n in globals()",
        "eval('part_' + str(n))",
        "getattr(sys.modules['__main__'], f'part_{n}'), hasattr(sys.modules['__main__'], 'lo' + 'ck' * n + 'x')",
        "sorted(name for name in globals() if name.startswith('part_'))",
    ],
)
def test_the_name_is_found_and_no_other_variable_is_touched(nb, expression):
    nb.run(f"{NOTEBOOK}    def work(n): return {expression}")
    reply = nb.run("nbpar.map(work, [0, 1])")
    assert (reply.result, reply.stderr) == (nb.eval("[work(0), work(1)]"), "")
    assert nb.eval("touched") == []


@pytest.mark.local("A pool stays on the kernel's machine.")
def test_in_a_pool_and_in_a_loop(nb):
    nb.run(
        f"{NOTEBOOK}    def work(n): return pickle.loads(pickles[n]).value(), globals()[f'part_{{n}}']"
    )
    want = [(5, [1]), (5, [2])]
    assert (
        nb.eval("with nbpar.get_context().Pool(2) as pool: got = pool.map(work, [0, 1])\ngot")
        == want
    )
    assert nb.eval("%%nbpar --loop\n[work(n) for n in range(2)]") == want


def test_a_loop_that_looks_up_its_own_carried_variable_gives_the_serial_answer(nb):
    nb.run("total, name = 1, 'total'\ndef look(): return globals()[name]")
    nb.attempt("%%nbpar --loop\nfor n in range(5):\n  step = look()\n  total += step")
    assert nb.reply.error == "LoopError" or nb.eval("total") == 32


def test_going_through_all_variables_passes_over_those_that_cannot_be_sent(nb):
    nb.run(NOTEBOOK)
    parts = "[value for name, value in globals().items() if name[:5] == 'part_']"
    assert nb.eval(f"nbpar.map(lambda _: {parts}, [0])") == [[[1], [2]]]
    message = nb.fail("nbpar.map(lambda name: globals()[name], ['lock'])", "TransferError").message
    assert message.startswith("`lock` cannot be sent")
    nb.fail("nbpar.map(lambda name: globals()[name], ['absent'])", "KeyError")
