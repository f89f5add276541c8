"""These fixtures give the tests real kernels, scripts and a Dask cluster."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, Phase, settings
from support import first_cells, marks
from support.dask_cluster import DaskCluster
from support.kernel import PATIENCE, Kernel
from support.selection import DASK, START_METHODS, is_heavy

settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[Phase.explicit, Phase.generate],  # Shrinking through real workers takes minutes.
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job ignores interrupts, and the tests' scripts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=[*START_METHODS, pytest.param(DASK, marks=marks.needs("distributed"))])
def start(request):
    """Return how the test's workers start. `support.selection` says which variants run."""
    return request.param


@pytest.fixture(scope="session")
def dask_cluster(tmp_path_factory):
    """Return a Dask cluster of two hosts."""
    cluster = DaskCluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


class KernelFactory:
    """This starts kernels whose workers use one start method, or a cluster."""

    def __init__(self, start, cluster):
        self.start = start
        self.address = cluster and cluster.address

    def start_kernel(self, folder, load=True, **env):
        method = {} if self.address else {"NBPAR_START": self.start}
        kernel = Kernel(folder, method | env, load)
        if self.address:
            kernel.run(f"import nbpar; nbpar.configure(on={self.address!r});")
        return kernel


@pytest.fixture
def kernel_factory(start, request):
    return KernelFactory(start, request.getfixturevalue("dask_cluster") if start == DASK else None)


class SharedKernel:
    """This holds the kernel that consecutive tests share, as the cells of a notebook do.

    A test gets a new kernel if the last test left it busy, or used another start method. Tests that
    need a heavy library do not share a kernel with those that need none, which it would slow down.
    """

    def __init__(self, tmp_path_factory):
        self._tmp_path_factory = tmp_path_factory
        self._kernel = self._kind = None

    def get(self, factory, heavy):
        if self._kind != (factory.start, heavy) or self._kernel.busy:
            self.close()
            self._kernel = factory.start_kernel(self._tmp_path_factory.mktemp("kernel"))
            self._kind = factory.start, heavy
        return self._kernel

    def close(self):
        kernel, self._kernel, self._kind = self._kernel, None, None
        if kernel:
            kernel.close()


@pytest.fixture(scope="session")
def _shared_kernel(tmp_path_factory):
    shared = SharedKernel(tmp_path_factory)
    yield shared
    shared.close()


@pytest.fixture
def nb(kernel_factory, _shared_kernel, tmp_path, request):
    """Return a notebook with no variables, in an empty folder, that defaults to two workers."""
    kernel = _shared_kernel.get(kernel_factory, is_heavy(request.node))
    defaults = {"workers": 2, "on": kernel_factory.address}
    kernel.run(
        f"""{first_cells.RESET}
    os.chdir({str(tmp_path)!r})
    nbpar.configure(**dict.fromkeys(nbpar.configure()) | {defaults!r});
    """
    )
    return kernel


@pytest.fixture
def new_kernel(kernel_factory, tmp_path):
    """Return a function that starts a kernel, for a test that changes or kills its own."""
    kernels = []

    def make(load=True, **env):
        kernels.append(kernel_factory.start_kernel(tmp_path, load, **env))
        return kernels[-1]

    yield make
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def script(start, tmp_path):
    """Return a function that runs code as a plain script."""

    def run(code, *python_args, wrapper=(), **env):
        (tmp_path / "script.py").write_text(textwrap.dedent(code))
        return subprocess.run(
            [*wrapper, sys.executable, *python_args, "script.py"],
            cwd=tmp_path,
            env={**os.environ, "NBPAR_START": start, **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    return run


@pytest.fixture
def confined_script(script):
    """Return a function that runs a script in its own mount namespace, with a 64 MB /dev/shm."""
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*wrapper, "true"], capture_output=True).returncode
    ):
        pytest.skip("cannot make a mount namespace")
    return functools.partial(script, wrapper=wrapper)


@pytest.fixture(autouse=True)
def _dask_workers_survive(request):
    """Check, with --on-cluster, that no test costs a Dask worker."""
    if request.config.getoption("tier") != "on-cluster":
        yield
        return
    cluster = request.getfixturevalue("dask_cluster")
    before = cluster.dask_workers()
    yield
    assert cluster.dask_workers() == before


@pytest.fixture(autouse=True)
def _lock_for_alone_tests(request, tmp_path_factory):
    """Hold a lock that xdist's processes share, and that a test marked `alone` takes exclusively.

    Such a test holds nbpar to a deadline, or compares PSS or USS. Those figures move when another
    test's process loads a library or ends.
    """
    if "PYTEST_XDIST_WORKER" not in os.environ or sys.platform == "win32":
        yield
        return
    import fcntl

    folder = tmp_path_factory.getbasetemp().parent
    mode = fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH
    with open(folder / "queue.lock", "w") as queue, open(folder / "tests.lock", "w") as lock:
        fcntl.flock(queue, fcntl.LOCK_EX)  # This keeps a waiting test from being overtaken.
        fcntl.flock(lock, mode)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield
        fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may still have it open.
