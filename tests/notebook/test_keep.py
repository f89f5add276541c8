"""These tests check that `--keep` holds variables in their ranks from cell to cell."""

import pytest

pytestmark = pytest.mark.once

KEEP = "%%nbpar --keep log,count\nimport math\nclass Log(list):\n  def size(self): return math.floor(len(self) * K)\nlog, count = Log([rank]), 0"


@pytest.fixture
def kept(nb):
    nb.run("K = 1")
    nb.run(KEEP)
    yield nb
    nb.run("log = count = None")


@pytest.mark.cluster_sample
def test_kept_names_stay_in_their_ranks_and_see_current_globals(kept):
    nb = kept
    nb.run("def helper(): return list(log)")
    assert nb.eval("nbpar.map(abs, [-1]), 'log' in globals()") == ([1], False)
    assert nb.run("%%nbpar\nlog.append(7); count += 1").stderr == ""
    nb.run("K = 10")
    assert nb.eval("%%nbpar\nhelper(), log.size(), count") == [([0, 7], 20, 1), ([1, 7], 20, 1)]
    assert "keep count, log" in nb.run("%nbpar status").stdout
    assert "needs --workers 2" in nb.fail("%%nbpar -n 3\nlog", "UsageError").message


def test_kept_names_outlast_the_idle_time_until_they_are_rebound(kept):
    nb = kept
    nb.run(
        "nbpar.configure(idle_timeout=0.05); time.sleep(0.3); nbpar.configure(idle_timeout=None)"
    )
    assert nb.eval("%%nbpar\nlist(log)") == [[0], [1]]
    nb.run("log = 'mine'")
    assert nb.eval("%%nbpar\nlog, count") == [("mine", 0)] * 2
    nb.run("count = 1")
    assert nb.eval("nbpar.stats().procs") == 0


@pytest.mark.parametrize(
    ("loss", "why"),
    [
        ("%%nbpar\nlog.append(1 / rank)", "failed with ZeroDivisionError"),
        ("%nbpar stop", "were stopped"),
    ],
)
def test_lost_state_is_an_error_that_says_so(kept, loss, why):
    nb = kept
    nb.attempt(loss)
    message = nb.fail("%%nbpar\nlog", "NbparError").message
    assert "`log` was kept in the workers, but is lost" in message
    assert why in message
    assert nb.eval("%%nbpar\nrank") == [0, 1]
    nb.run(KEEP)
    assert nb.eval("%%nbpar\nlist(log)") == [[0], [1]]


def test_a_cell_that_assigns_its_kept_name_starts_over(nb):
    nb.run("value = 1")
    for _ in range(2):
        assert nb.eval("%%nbpar --keep value\nvalue = [value]\nvalue") == [[1]] * 2
    assert (
        "did not leave a `nothing`" in nb.fail("%%nbpar --keep nothing\npass", "NameError").message
    )
    nb.run("del value")
