import functools
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, Phase, settings
from support import cluster_selection, marks
from support.dask_cluster import DaskCluster
from support.kernel import PATIENCE, Kernel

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


#: Not a way of starting workers, but a place for them.
DASK = "dask"


def pytest_addoption(parser):
    parser.addoption(
        "--on-cluster",
        action="store_true",
        help="run every behaviour test that applies on a Dask cluster, and nothing else",
    )


@pytest.fixture(
    scope="session",
    params=[
        *(["template", "spawn"] if sys.platform == "linux" else ["spawn"]),
        pytest.param(DASK, marks=marks.needs("distributed")),
    ],
)
def start(request):
    """Every test that uses workers runs on both ways of starting them, and some on a cluster."""
    return request.param


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """A Dask cluster of two hosts."""
    lab = DaskCluster(tmp_path_factory.mktemp("cluster"))
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def _place(start, request):
    """A kernel's environment, and its default for `on`."""
    if start == DASK:
        return {}, request.getfixturevalue("lab").address
    return {"NBPAR_START": start}, None


@pytest.fixture(scope="session")
def _shared(_place, tmp_path_factory):
    """Most tests share a kernel, as cells do. One that leaves it busy gets it replaced."""
    kernels = []

    def get():
        if kernels and kernels[0].busy:
            kernels.pop().close()
        if not kernels:
            kernels.append(Kernel(tmp_path_factory.mktemp("kernel"), _place[0]))
        return kernels[0]

    yield get
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def nb(_shared, _place, tmp_path):
    """A notebook with no variables, in an empty folder, that defaults to two workers."""
    kernel = _shared()
    kernel.run(
        f"""
        import nbpar, os, sys, time
        for _name in [n for n in globals() if n not in get_ipython().user_ns_hidden]:
            if _name not in ("nbpar", "os", "sys", "time"):
                del globals()[_name]
        Out.clear()
        os.chdir({str(tmp_path)!r})
        nbpar.configure(**dict.fromkeys(nbpar.configure()) | {{"workers": 2, "on": {_place[1]!r}}});
        """
    )
    return kernel


@pytest.fixture
def new_kernel(_place, tmp_path):
    """Starts kernels for tests that change or kill theirs."""
    kernels = []

    def make(load=True, **env):
        kernels.append(Kernel(tmp_path, {**_place[0], **env}, load))
        if _place[1]:
            kernels[-1].run(f"import nbpar; nbpar.configure(on={_place[1]!r});")
        return kernels[-1]

    yield make
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def script(start, tmp_path):
    """Runs code as a plain script."""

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
    """Runs a script in a mount namespace of its own, with a 64 MB /dev/shm."""
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*wrapper, "true"], capture_output=True).returncode
    ):
        pytest.skip("cannot make a mount namespace")
    return functools.partial(script, wrapper=wrapper)


def pytest_collection_modifyitems(config, items):
    everything = config.getoption("--on-cluster")

    def is_wanted(item):
        start = getattr(item, "callspec", None) and item.callspec.params.get("start")
        if item.path.stem.startswith("test_cluster"):
            return start in (None, DASK) and not everything
        if start == DASK or (everything and "kernel" in item.fixturenames):
            return cluster_selection.is_selected(item, everything)
        repeat = item.get_closest_marker("once") and start == "spawn" and sys.platform == "linux"
        return not (repeat or everything)

    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def _on_cluster(request):
    """Sends a module's own kernel there too, and checks that no test costs a Dask worker."""
    if not request.config.getoption("--on-cluster"):
        yield
        return
    lab = request.getfixturevalue("lab")
    if "kernel" in request.fixturenames:
        request.getfixturevalue("kernel").run(f"nbpar.configure(on={lab.address!r});")
    before = lab.dask_workers()
    yield
    assert lab.dask_workers() == before


@pytest.fixture(autouse=True)
def _turn(request, tmp_path_factory):
    """Tests run two at a time, except those that hold the product to a deadline, and those that
    compare PSS or USS, which move when another test's process loads a library or ends."""
    if "PYTEST_XDIST_WORKER" not in os.environ or sys.platform == "win32":
        yield
        return
    import fcntl

    folder = tmp_path_factory.getbasetemp().parent
    with open(folder / "gate", "w") as gate, open(folder / "room", "w") as room:
        fcntl.flock(gate, fcntl.LOCK_EX)  # so that a test waiting for the room is not overtaken
        fcntl.flock(
            room, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH
        )
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield
        fcntl.flock(room, fcntl.LOCK_UN)  # A forked child may still have it open.
