"""These tests check that an interrupt reaches a `Process` on every system, and hides no crash."""

import pytest
from support import marks

pytestmark = [pytest.mark.once, pytest.mark.local("A process runs on the kernel's machine.")]

#: This is how nbpar passes on the cell's interrupt, and how Python 3.14's `Process.interrupt` works.
CELL = """
    context = nbpar.get_context()
    ready = context.Event()
    def nap():
        try:
            ready.set()
            time.sleep(60)
        except KeyboardInterrupt:
            {handler}
    process = context.Process(target=nap); process.start()
    ready.wait(60); process._popen.interrupt(); process.join(30)
    process.exitcode
"""


def test_an_interrupt_raises_in_the_process(nb):
    assert nb.eval(CELL.format(handler="sys.exit(7)")) == 7


@pytest.mark.full
@marks.posix
def test_a_crash_after_an_interrupt_is_shown(nb):
    reply = nb.run(CELL.format(handler="os.abort()"))
    assert "WorkerDied" in reply.stderr
