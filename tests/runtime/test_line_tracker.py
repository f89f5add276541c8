"""These tests check that the thread which notes a worker's line cannot disturb the user's code."""

import pytest
from support import marks


@pytest.mark.once
@pytest.mark.local
def test_noting_a_line_loads_nothing_that_another_thread_may_be_loading(script):
    done = script("""
        import sys, sysconfig
        from nbpar.runtime.worker.line_tracker import best_line

        sysconfig.get_config_vars = None  # Its first call is not safe beside another thread's.
        before = set(sys.modules)
        print(best_line([(__file__, 7, "work")])[1], set(sys.modules) - before)
        """)
    assert done.stdout.split() == ["7", "set()"], done.stderr


@pytest.mark.once
@pytest.mark.local
def test_no_collection_starts_while_the_frames_of_another_thread_are_read(script):
    """On Python 3.11, the other thread could go on meanwhile, and have its stack overwritten."""
    done = script("""
        import gc, sys, threading
        from nbpar.runtime.common.thread_frames import describe_frames

        def descend(depth):
            if depth:
                return descend(depth - 1)
            arrived.set()
            leave.wait(60)

        def note_collection(*_):
            if sys._getframe(1).f_code is describe_frames.__wrapped__.__code__:
                collections.append(1)

        arrived, leave, collections = threading.Event(), threading.Event(), []
        (thread := threading.Thread(target=descend, args=(50,))).start()
        arrived.wait(60)
        gc.callbacks.append(note_collection)
        gc.set_threshold(1)
        names = describe_frames(thread.ident, lambda frame: frame.f_code.co_name)
        gc.callbacks.clear()
        leave.set()
        print(names.count("descend"), len(collections), gc.isenabled())
        """)
    assert done.stdout.split() == ["51", "0", "True"], done.stderr


@marks.posix
@pytest.mark.once
@pytest.mark.parametrize("noted", ["os.kill(os.getpid(), 0)", "os.system('true')"])
def test_noting_a_line_keeps_none_of_the_functions_variables(nb, noted):
    cell = f"""
        import gc, weakref
        def work():
            held = {{1}}
            {noted}
            return weakref.ref(held)
        def is_freed(_):
            gc.disable()
            try:
                held, end = work(), time.monotonic() + 5
                while held() and time.monotonic() < end: time.sleep(0.01)
                return held() is None
            finally: gc.enable()
        nbpar.map(is_freed, [0])
    """
    assert nb.eval(cell) == [True]
