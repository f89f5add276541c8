"""These tests check what a worker loads, and what it holds from one run to the next."""

import pytest
from support import marks

KERNEL_SIDE = """
    import sys
    def kernel_side():
        packages = "api cluster runtime.run runtime.pool runtime.monitor runtime.futures"
        packages += " notebook.display notebook.loop.kernel notebook.loop.compile"
        loaded = [name for name in packages.split() if f"nbpar.{name}" in sys.modules]
        return loaded + ["IPython"] * ("IPython" in sys.modules)
"""


@pytest.mark.local("An executor and a Process stay on the kernel's machine.")
def test_a_worker_imports_none_of_the_kernels_side(new_kernel):
    kernel = new_kernel()
    kernel.run(KERNEL_SIDE)
    assert "runtime.run" in kernel.eval("kernel_side()")
    assert kernel.eval("%%nbpar -n 1\nnbpar.shard([1])\nkernel_side()") == [[]]
    assert kernel.eval("%%nbpar -n 1 --loop\n[kernel_side() for _ in range(1)]") == [[]]
    assert kernel.eval("list(nbpar.map(lambda _: kernel_side(), [0], to='stored'))") == [[]]
    assert (
        kernel.eval(
            "with nbpar.Executor(1) as pool: call = pool.submit(kernel_side)\ncall.result()"
        )
        == []
    )
    cell = """
        context = nbpar.get_context()
        queue = context.Queue()
        process = context.Process(target=lambda: queue.put(kernel_side()))
        process.start()
        queue.get(timeout=60)
    """
    assert kernel.eval(cell) == []


@marks.torch
@pytest.mark.once
@pytest.mark.full
def test_nor_does_a_rank_of_a_process_group(new_kernel):
    kernel = new_kernel()
    kernel.run(KERNEL_SIDE)
    assert kernel.eval("%%nbpar -n 1 --ddp\nkernel_side()") == [[]]


@pytest.mark.local("A host may give the second run another worker.")
def test_each_run_has_a_state_of_its_own(nb):
    nb.run("""
        def leave_something(rank):
            from nbpar.runtime.common.state import STATE
            found = dict(STATE.run.shard_checksums)
            STATE.run.shard_checksums["somewhere", 1] = [rank]
            return os.getpid(), found
    """)
    first, second = (nb.eval("nbpar.spawn(leave_something, workers=1)")[0] for _ in range(2))
    assert first == second == (first[0], {})


@pytest.mark.once
@pytest.mark.parametrize(
    ("change", "look"),
    [
        ("log.setLevel(logging.ERROR)", "log.level"),
        (
            "log.addHandler(logging.NullHandler()); log.propagate = False",
            "len(log.handlers), log.propagate",
        ),
        ("os.close(1)", "os.write(1, b'')"),
        pytest.param(
            "import matplotlib.pyplot as plt; plt.plot([1]); 1 / 0",
            "__import__('matplotlib.pyplot').pyplot.get_fignums()",
            marks=[marks.needs("matplotlib"), pytest.mark.full],
        ),
    ],
)
def test_what_a_run_changes_in_the_process_is_gone_in_the_next(nb, change, look):
    nb.run(
        f"import logging\nlog = logging.getLogger('mine')\ndef change(_): {change}\ndef look(_): return {look}"
    )
    before = nb.eval("nbpar.map(look, [0])")
    nb.run("nbpar.map(change, [0], errors='collect')")
    assert nb.eval("nbpar.map(look, [0])") == before


@marks.torch
@pytest.mark.once
@pytest.mark.full
def test_the_ranks_of_a_process_group_are_not_used_again(nb):
    ranks = nb.eval("nbpar.spawn(lambda _: os.getpid(), ddp=True)")
    assert not set(ranks) & set(nb.eval("nbpar.spawn(lambda _: os.getpid())"))
