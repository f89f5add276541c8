"""These tests check the limits on memory and descriptors. Every hog here stops at 1 GiB."""

import contextlib
import os
import re
from pathlib import Path

import pytest
from support import marks
from support.kernel import running, wait_until

from nbpar.system import cgroups

HOG = """
    def hog(name):
        kept = []
        for _ in range(100 if name == "greedy" else 0):
            kept.append(b"x" * (10 << 20)); time.sleep(0.02)
"""


@pytest.mark.cluster_sample
def test_max_memory_names_the_worker_the_item_and_what_grew(nb):
    nb.run(HOG)
    reply = nb.fail(
        "nbpar.map(hog, ['a', 'greedy'], workers=1, max_memory='500MB')", "MemoryLimitError"
    )
    assert "more than its limit of 500 MiB" in reply.message
    assert "worker 0 was running item 1 ('greedy'). Its private memory grew" in reply.message
    assert "in hog" in reply.message
    assert nb.eval("%%nbpar --max-memory 2GB\nrank") == [0, 1]


@pytest.mark.once
@pytest.mark.full
def test_results_that_pile_up_are_named_as_the_cause(nb):
    reply = nb.fail(
        "nbpar.map(lambda _: time.sleep(0.04) or bytes(10 << 20), range(100), max_memory='700MB')",
        "MemoryLimitError",
    )
    assert "The results grew to" in reply.message
    assert "imap" in reply.message
    nb.run("sys.last_value.partial.clear()")


@pytest.mark.once
@pytest.mark.full
def test_shared_data_counts_once(nb):
    nb.run("import numpy as np\ndata = np.ones(400 << 17)")
    assert (
        nb.eval(
            "%%nbpar -n 4 -q --max-memory 800MB\ntotal = data.sum(); time.sleep(0.7); int(total)"
        )
        == [400 << 17] * 4
    )


@pytest.mark.once
def test_data_that_cannot_fit_is_refused_before_it_is_copied(nb):
    nb.run("import numpy as np\ndata = np.zeros(200 << 17); text = 'x' * (60 << 20)")
    assert (
        "200 MiB of it is in `data`"
        in nb.fail("%%nbpar --max-memory 100MB\ndata", "MemoryLimitError").traceback
    )
    assert nb.eval("nbpar.stats().segment_bytes") < 200 << 20
    assert (
        "`text` would be copied into each of 2 workers"
        in nb.fail("%%nbpar --max-memory 100MB\ntext", "MemoryLimitError").message
    )


@pytest.mark.parametrize("value", ["2", "lots", "-1GB", "2 bananas"])
@pytest.mark.once
def test_a_size_needs_its_unit(nb, value):
    assert (
        "as in --max-memory 2GB"
        in nb.fail(f"%%nbpar --max-memory='{value}'\n1", "UsageError").message
    )


@pytest.fixture
def confined(new_kernel):
    """Return a kernel in a real 600 MiB memory cgroup, made below the tests' own."""
    own = next(iter(cgroups._folders("memory", Path("/"))), Path("/nonexistent"))
    group = own / f"nbpar-test-{os.getpid()}"
    try:
        group.mkdir()
        (
            group / ("memory.max" if (group / "memory.max").exists() else "memory.limit_in_bytes")
        ).write_text(str(600 << 20))
    except OSError:
        with contextlib.suppress(OSError):
            group.rmdir()
        pytest.skip("cannot make a memory cgroup")
    nb = new_kernel(load=False)
    try:
        (group / "cgroup.procs").write_text(str(nb.process.pid))
        nb.run("%load_ext nbpar\nimport nbpar, os, time\nprecious = 7")
        yield nb
    finally:
        nb.process.kill()
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


@pytest.mark.local("It looks at the kernel's own container.")
@marks.linux
@pytest.mark.once
@pytest.mark.alone
@pytest.mark.full
def test_a_real_container(confined, tmp_path):
    nb = confined
    nb.run(HOG)
    assert nb.eval("nbpar.stats().limit_bytes") == 600 << 20
    message = nb.fail("nbpar.map(hog, ['greedy'])", "MemoryLimitError").message
    assert "The container was about to run out of memory" in message

    nb.run("import numpy as np\ndata = np.ones(320 << 17)")
    assert (
        "does not fit in shared memory"
        in nb.fail("%%nbpar\ndata.sum()", "MemoryLimitError").message
    )
    nb.run("del data")

    # With the kernel paused, its guard cannot act first.
    nb.start(
        "%%nbpar -n 1\nprint(os.getpid())\nwhile not os.path.exists('go'): time.sleep(0.01)\nb'x' * (1 << 30);"
    )
    pid = int(nb.listen(lambda reply: reply.stdout).stdout.split()[-1])
    worker = next(p for p in nb.descendants() if p.pid == pid)
    nb.process.suspend()
    (tmp_path / "go").touch()
    wait_until(lambda: not running([worker]))
    nb.process.resume()
    assert nb.listen().error == "MemoryLimitError"
    assert "the system killed rank 0 while running your code" in nb.reply.message
    assert nb.eval("%%nbpar -n 1\nprecious") == [7]


@pytest.mark.local("It looks at the kernel's own container.")
@marks.linux
@pytest.mark.once
@pytest.mark.full
def test_a_failure_after_millions_of_results_needs_no_more_memory(confined):
    confined.fail("nbpar.map(lambda i: 1 / (5_999_999 - i), range(6_000_000))", "ZeroDivisionError")
    finished = "import sys; finished = sys.last_value.partial; len(finished) > 5e6, finished[0]"
    assert confined.eval(finished) == (True, 1 / 5_999_999)


@marks.linux
@pytest.mark.parametrize(
    ("leak", "kind"), [("open(__file__)", "files in"), ("socket.socket()", "sockets")]
)
def test_descriptors_are_raised_and_a_leak_is_named(script, leak, kind):
    done = script(
        f"""
        import resource, socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 300))
        import nbpar
        print(nbpar.map(lambda _: resource.getrlimit(resource.RLIMIT_NOFILE), [0]))
        def leak(kept):
            for _ in range(400): kept.append({leak})
        nbpar.map(leak, [[]])
        """
    )
    assert done.stdout == "[(300, 300)]\n"
    assert re.search(f"Of 300 open descriptors, 29[67] are {kind}", done.stderr)
