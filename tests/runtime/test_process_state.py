"""These tests check that each run gets the kernel's settings, and leaves none of its own behind."""

import pytest
from support import marks


def test_nothing_survives_in_a_worker(nb):
    nb.run("class A: pass\nx = 1")
    nb.run(
        "%%nbpar\nleft = x; A.mark = 1; os.environ['LEFT'] = '1'; os.chdir('..'); sys.path.append('z')"
    )
    nb.run("del x")
    cell = "%%nbpar\n[n for n in dir() if len(n) in (1, 4)], hasattr(A, 'mark'), 'LEFT' in os.environ, 'z' in sys.path, os.getcwd()"
    assert nb.eval(cell) == [(["A", "rank"], False, False, False, nb.eval("os.getcwd()"))] * 2


def test_process_state_is_as_it_is_now(nb):
    nb.run(
        "nbpar.spawn(abs)\nimport decimal, warnings, numpy as np\nos.mkdir('sub'); os.chdir('sub')"
    )
    cell = """
        def state(_):
            try: warnings.warn("x", decimal_warning)
            except Warning: raised = True
            return raised, os.getcwd(), os.environ["MINE"], np.geterr()["divide"], decimal.getcontext().prec
        class decimal_warning(UserWarning): pass
        os.environ["MINE"] = "now"
        with warnings.catch_warnings(), np.errstate(divide="raise"), decimal.localcontext() as c:
            c.prec = 7
            warnings.simplefilter("error", decimal_warning)
            same = nbpar.spawn(state) == [state(0)] * 2
        same
        """
    assert nb.eval(cell)


@marks.posix
@pytest.mark.local("A host keeps its own umask.")
def test_the_umask_and_the_names_of_log_levels_reach_warm_workers(nb):
    nb.run("""
        import logging
        def state(_):
            os.umask(mask := os.umask(0))
            return mask, logging.getLevelName(25)
        nbpar.spawn(state)
        before = os.umask(0o027)
        logging.addLevelName(25, "NOTE")
        got = [*nbpar.spawn(state), state(0)]
        os.umask(before)
        """)
    assert nb.eval("got") == [(0o027, "NOTE")] * 3


@marks.torch
def test_torch_settings_follow_and_reset(nb):
    nb.run("import torch\nstate = lambda _: (str(torch.ones(1).dtype), torch.is_grad_enabled())")
    nb.run(
        "torch.set_default_dtype(torch.float64)\nwith torch.no_grad(): got = nbpar.spawn(state)\ntorch.set_default_dtype(torch.float32)"
    )
    assert nb.eval("got, nbpar.spawn(state)") == (
        [("torch.float64", False)] * 2,
        [("torch.float32", True)] * 2,
    )


@pytest.mark.once
@pytest.mark.local("Nothing in it depends on where the workers are.")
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


@pytest.mark.once
@pytest.mark.local("It checks the collector of the kernel and of its local workers.")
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


@pytest.mark.local("It checks the limits of the kernel's machine.")
@marks.torch
def test_torch_threads_are_set_for_each_run(nb):
    nb.run("import torch")
    assert nb.eval(
        "%%nbpar -n 1 --threads 2\nn = torch.get_num_threads(); torch.set_num_threads(3); n"
    ) == [2]
    assert nb.eval("%%nbpar -n 1 --threads 2\ntorch.get_num_threads()") == [2]
    assert nb.eval("%%nbpar -n 1 --seed 0\ntorch.get_num_threads()") == [1]
