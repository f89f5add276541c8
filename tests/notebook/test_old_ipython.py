"""These tests check what nbpar must do for itself on IPython 7, and must not repeat on later ones."""

import pytest

pytestmark = pytest.mark.once


@pytest.mark.local("The kernel formats the traceback.")
def test_an_errors_note_is_shown_once_without_the_extension(new_kernel):
    nb = new_kernel(load=False)
    nb.run("import nbpar")
    for mode in ("Context", "Plain", "Minimal"):
        nb.run(f"%xmode {mode}")
        reply = nb.fail("nbpar.map(lambda x: 1 / x, [1, 0], workers=0)", "ZeroDivisionError")
        assert reply.traceback.count("Raised on item 1 (0).") == 1


def test_a_crash_in_a_magics_cell_gives_the_cells_number(nb):
    reply = nb.fail("%%nbpar -n 1\nready = True\nos._exit(3)", "WorkerDied")
    inputs = [m["content"] for m in reply.messages if m["msg_type"] == "execute_input"]
    assert f"Last line: Cell In[{inputs[0]['execution_count']}], line 3\n" in reply.message
