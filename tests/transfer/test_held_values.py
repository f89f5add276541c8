"""These tests check that workers reuse long containers and compiled functions only when they may."""

import pytest
from support import marks
from support.kernel import wait_until

pytestmark = [pytest.mark.once, pytest.mark.local("Workers on a cluster hold only pins.")]

#: A worker notes the last table that it has seen, and so can tell whether it has the same copy.
SETUP = """
    table = {n: [n] for n in range(120_000)}
    def is_same(table):
        same, sys.last_table = getattr(sys, "last_table", None) is table, table
        return same
    def everywhere(function): return set(nbpar.spawn(lambda _: function(), quiet=True))
    """


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    yield nb
    nb.run("everywhere(lambda: vars(sys).pop('last_table', None) is None);")


def test_an_unchanged_container_is_not_rebuilt_and_any_change_is_seen(nb):
    assert nb.eval("everywhere(lambda: is_same(table))") == {False}
    assert nb.eval("everywhere(lambda: (is_same(table), table[5][0]))") == {(True, 5)}
    for value in ("5.0", "6"):
        nb.run(f"table[5][0] = {value}")
        assert nb.eval("everywhere(lambda: (is_same(table), repr(table[5][0])))") == {
            (False, value)
        }


def test_a_workers_write_does_not_last(nb):
    for _ in range(2):
        nb.run("everywhere(lambda: table[99_999].append(0));")
        assert nb.eval("everywhere(lambda: (len(table[99_999]), -1 in table))") == {(1, False)}
        assert "`table`" in nb.run("everywhere(lambda: table.setdefault(-1, [0]).append(0))").stderr


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ("table[5]", "other is table[5]"),
        ("table", "other is table"),
        ("{'all': table}", "other['all'] is table"),
        ("dict(table)", "other[5] is table[5] and other is not table"),
        ("list(table.values()) * 2", "other[5] is table[5]"),
        ("{n: [n] for n in range(120_000)}", "other is not table and other[5] is not table[5]"),
    ],
)
def test_what_two_variables_have_in_common_arrives_as_one_object(nb, other, same):
    nb.run(f"other = {other}")
    assert nb.eval(f"[everywhere(lambda: {same}) for _ in range(2)]") == [{True}] * 2


def test_a_container_with_a_cycle_is_sent_as_usual(nb):
    nb.run("table[0].append(table)")
    assert nb.eval("everywhere(lambda: table[0][1] is table)") == {True}


@pytest.mark.parametrize("action", ["del table", "everywhere(int)"])
def test_workers_let_go_of_a_container_that_is_out_of_use(nb, action):
    holds = "any(worker.held for worker in nbpar.runtime.pool.local.POOL.workers())"
    assert nb.eval(f"everywhere(lambda: len(table)); {holds}")
    nb.run(action)
    wait_until(lambda: not nb.eval(holds))


@marks.needs("jax")
@pytest.mark.libraries
def test_a_jitted_function_is_traced_again_only_if_what_it_reads_has_changed(nb):
    nb.run("""
        import jax, numpy as np
        scale, weights, traces = 2, np.ones(3), []
        @jax.jit
        def f(x):
            traces.append(1)
            return (x * scale * weights).sum()
        def call(): return float(f(1.0)), len(traces)
        def call_with_other_scale():
            global scale
            scale = 100
            result, scale = float(f(np.ones(3))), 3
            return result
        """)
    assert nb.eval("[everywhere(call) for _ in range(3)]") == [{(6, 1)}, {(6, 0)}, {(6, 0)}]
    assert nb.eval("scale = 3; everywhere(call)") == {(9, 1)}
    assert nb.eval("weights[0] = 2; everywhere(call), everywhere(call)") == ({(12, 1)}, {(12, 0)})
    assert nb.eval("everywhere(call_with_other_scale)") == {400}
    assert nb.eval("everywhere(lambda: float(f(np.ones(3))))") == {12}
    for value in (1.0, 8.0):  # Defining it again is how a user has it read a file again.
        nb.run(f"np.save('w.npy', {value})")
        nb.run("@jax.jit\ndef g(x): return x * np.load('w.npy')")
        assert nb.eval("everywhere(lambda: float(g(1.0)))") == {value}
    nb.run("def call_g(): return float(g(1.0))\nnp.save('w.npy', 2.0); jax.clear_caches()")
    assert nb.eval("everywhere(call_g)") == {2}
    cell = "first = everywhere(call_g)\nnp.save('w.npy', 3.0)\njax.clear_caches()\n"
    assert nb.eval(cell + "first, everywhere(call_g)") == ({2}, {3})
    nb.run("def reset(): jax.clear_caches()")
    for value, clearing in enumerate(["g.clear_cache()", "reset()", "reset()"], 4):
        nb.run("everywhere(call_g)")
        nb.run("everywhere(call_g)")
        nb.run(f"np.save('w.npy', {value})\n{clearing}")
        assert nb.eval("everywhere(call_g)") == {value}
    assert nb.eval("[everywhere(call) for _ in range(2)]") == [{(12, 1)}, {(12, 0)}]
