"""These tests interrupt a call at a sample of its points. `tools/soak.py` tries them all."""

import pytest
from support import faults, marks

pytestmark = pytest.mark.local("It looks for leftovers of the local pool.")


@pytest.mark.once
@pytest.mark.parametrize("twice", [marks.full(False), True])
@pytest.mark.parametrize("entry", faults.ENTRIES)
def test_an_interrupt_at_any_point(nb, entry, twice):
    nb.run(faults.FIRST_CELL)
    faults.sweep_interrupts(nb, entry, 15, twice)


@pytest.mark.once
def test_no_interrupt_leaves_the_notebooks_warnings_hidden(nb):
    nb.run(faults.INTERRUPTS_CELL)
    nb.run(
        """
        from nbpar.runtime.common.quiet import quietly
        def look():
            with quietly(): len("")
        before, spoilt = list(warnings.filters), []
        for point in points_of(look):
            interrupt(look, point)
            spoilt += [point] * (warnings.filters != before)
        """
    )
    assert nb.eval("spoilt") == []


@pytest.mark.once
def test_an_interrupt_while_data_is_freed_is_not_lost_and_costs_nothing(script):
    done = script(
        """
        import _thread, os, time
        from nbpar import system
        from nbpar.system import address
        from nbpar.system.finalizers import Releaser

        segment, released = system.create_segment(8), [False]
        fd, held = segment.value, [[segment], [address.owned_view(8, 8, released.clear)]]
        del segment
        for objects in held:
            try:
                objects.append(Releaser(_thread.interrupt_main))  # This is freed first.
                objects.clear()
                for _ in range(1000): time.sleep(0.01)
            except KeyboardInterrupt:
                print("interrupted")
        print(released, os.path.exists(f"/dev/fd/{fd}"))
        """
    )
    assert (done.stdout, done.stderr) == ("interrupted\n" * 2 + "[] False\n", "")


@pytest.mark.once
@pytest.mark.parametrize("waiting", ["nbpar.map(time.sleep, items())", "time.sleep(next(items()))"])
def test_an_interrupt_that_a_finalizer_drops_is_sent_again(nb, waiting):
    nb.run(
        """
        import signal, weakref
        def items():
            weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
            yield 600
        nbpar.map(abs, [1])
        """
    )
    assert nb.fail(waiting, "KeyboardInterrupt").stderr == ""


@pytest.mark.once
def test_a_finalizers_other_errors_are_still_shown(nb):
    reply = nb.run("import weakref; nbpar.map(abs, [1]); weakref.finalize(set(), divmod, 1, 0)")
    assert "ZeroDivisionError" in reply.stderr


@pytest.mark.once
def test_a_second_interrupt_keeps_none_of_the_firsts_frames(nb):
    nb.run(
        """
        from nbpar.runtime.common.user_frames import hidden_frames
        class Stop:
            def __reduce__(self): raise KeyboardInterrupt
        def twice():
            with hidden_frames():
                try: nbpar.transfer.sender.Sender({}, None).pack(Stop(), "the item")
                finally: raise KeyboardInterrupt
        """
    )
    nb.fail("twice()", "KeyboardInterrupt")
    cell = "import traceback\n[f.name for f in traceback.extract_tb(sys.last_value.__context__.__traceback__)]"
    assert nb.eval(cell) == ["twice", "__reduce__"]


@pytest.mark.once
@pytest.mark.parametrize(
    "cell", ["nbpar.map(abs, items())", "%%nbpar --loop\n[n for n in items()]"]
)
def test_an_interrupt_on_an_instruction_that_has_no_line(nb, cell):
    """Python 3.11 gives no line number to the jump where a loop's branches meet."""
    nb.run(
        """
        from _thread import interrupt_main
        from nbpar.system.finalizers import Releaser
        def items():
            for _ in range(1000):
                held = Releaser(interrupt_main)
                if held:
                    if items: del held
            yield 1
        """
    )
    assert "del held" in nb.fail(cell, "KeyboardInterrupt").traceback
