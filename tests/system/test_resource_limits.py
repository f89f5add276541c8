"""These tests run with few descriptors, a small /dev/shm or a CPU quota."""

import pytest
from support import marks, meters
from support.containers import V2, container


@marks.posix
@pytest.mark.once
@pytest.mark.full
def test_5000_results_with_256_descriptors(script):
    done = script(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        import nbpar, numpy as np, time
        inputs = [np.full(300, i) for i in range(2000)]
        def make(i):
            time.sleep(0.021 if i < 300 else 0)  # This gives each a segment of its own.
            return np.full(20_000, inputs[i % 2000][0])
        kept = nbpar.map(make, range(5000), workers=4)
        print(all(a[-1] == i % 2000 for i, a in enumerate(kept)))
        for array in kept[:300]:  # Each gets a run, and all stay alive.
            nbpar.spawn(lambda _, a: len(a), (array,), workers=1)
        """
    )
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.local("It checks the limits of the kernel's machine.")
@marks.torch
@marks.linux
@pytest.mark.once
@pytest.mark.full
def test_descriptors_do_not_grow_with_the_number_of_tensors(nb):
    nb.run(meters.SOURCE)
    nb.run("import gc, torch\nfds = lambda _: (len(tensors), lasting_descriptors())[1]")
    count = (
        "tensors = [torch.ones(1024) for _ in range({})]\ngc.collect()\nnbpar.spawn(fds), fds(0)"
    )
    nb.run(count.format(1))
    assert nb.eval(count.format(10)) == nb.eval(count.format(20_000))


@marks.linux
@pytest.mark.once
@pytest.mark.full
def test_a_gibibyte_with_a_64_mb_dev_shm(confined_script):
    done = confined_script(
        """
        import nbpar, numpy as np, shutil
        data = np.ones(1 << 27)
        parts = nbpar.spawn(lambda r: data[r::16] * 2, workers=2)
        print(shutil.disk_usage("/dev/shm").total >> 20, [int(p.sum()) for p in parts])
        """
    )
    assert done.stdout == f"64 {[1 << 24] * 2}\n", done.stderr


@marks.linux
def test_workers_and_threads_follow_the_grant(script, tmp_path):
    container(tmp_path, V2, {"pod/box/cpu.max": "400000 100000"})
    done = script(
        """
        import os, pathlib, numpy, threadpoolctl, nbpar
        from nbpar.system import capacity, cgroups
        os.sched_getaffinity = lambda _: range(64)
        capacity._quota = lambda: cgroups.cpu_quota(pathlib.Path("."))
        def threads(_):
            numpy.ones(1)
            return threadpoolctl.threadpool_info()[0]["num_threads"]
        print(nbpar.spawn(threads), nbpar.spawn(threads, workers=2), nbpar.spawn(threads, workers=2, seed=0))
        os.sched_getaffinity = lambda _: [5]
        print(nbpar.spawn(threads))
        """
    )
    assert done.stdout == "[1, 1, 1, 1] [2, 2] [1, 1]\n[1]\n", done.stderr
