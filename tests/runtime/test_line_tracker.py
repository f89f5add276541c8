"""These tests check that the thread which notes a worker's line cannot disturb the user's code."""

import pytest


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
