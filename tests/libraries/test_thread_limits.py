"""These tests check that libraries keep to a worker's share of the CPUs, and to the user's choice."""

import os

import pytest
from support import marks

pytestmark = pytest.mark.once

#: Like the real one, this reads its variable once.
FAKE_POLARS = """
import os
threads = int(os.environ["POLARS_MAX_THREADS"])
def thread_pool_size(): return threads
"""
COUNT = """
    def counts(*shares):
        return [nbpar.map(count, [0], workers=1, threads=share)[0] for share in shares]
"""


@pytest.mark.full
def test_a_worker_whose_library_is_fixed_serves_only_the_same_share(nb, tmp_path):
    (tmp_path / "polars.py").write_text(FAKE_POLARS)
    nb.run(
        f"""{COUNT}
    def count(_, folder={str(tmp_path)!r}):
        sys.path.insert(0, folder)
        return __import__("polars").thread_pool_size(), os.getpid()
    nbpar.shutdown()
    """
    )
    try:
        first, again, wider = nb.eval("counts(1, 1, 3)")
        assert (first[0], again, wider[0]) == (1, first, 3)
        nb.run("os.environ['POLARS_MAX_THREADS'] = '5'")
        first, wider = nb.eval("counts(1, 3)")
        assert (first[0], wider) == (5, first)
    finally:
        nb.run("os.environ.pop('POLARS_MAX_THREADS', None); nbpar.shutdown()")


@pytest.mark.full
def test_a_workers_own_workers_do_not_take_its_share_for_the_users_choice(nb):
    nb.run(
        f"""{COUNT}
    count = lambda _: [os.environ[name] for name in ("RAYON_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")]
    """
    )
    assert nb.eval("%%nbpar -n 1 --threads 4\ncount(0), counts(2)") == [(["4", "4"], [["2", "2"]])]


#: By library: how a worker counts its threads, and the ways in which the user chooses one thread.
REAL = {
    "polars": ("polars.thread_pool_size()", ["os.environ['POLARS_MAX_THREADS'] = '1'"]),
    "cv2": (
        "cv2.getNumThreads()",
        ["os.environ['OPENCV_FOR_THREADS_NUM'] = '1'", "import cv2; cv2.setNumThreads(1)"],
    ),
    "tokenizers": (
        "tokenizers.get_max_threads()",
        ["import tokenizers; tokenizers.set_max_threads(1)"],
    ),
    "numba": (
        "numba.get_num_threads()",
        ["os.environ['NUMBA_NUM_THREADS'] = '1'", "import numba; numba.set_num_threads(1)"],
    ),
}


@pytest.mark.libraries
@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("library", [pytest.param(name, marks=marks.needs(name)) for name in REAL])
def test_real_libraries_follow_the_share_unless_the_user_has_chosen(new_kernel, library):
    if library == "tokenizers":
        pytest.importorskip(library, minversion="1")
    count, choices = REAL[library]
    nb = new_kernel()
    nb.run(f"{COUNT}\n    import os\n    def count(_): import {library}; return {count}")
    assert nb.eval("counts(1, 2, 1)") == [1, 2, 1]
    for choice in choices:
        nb.run(f"before = dict(os.environ)\n{choice}")
        assert nb.eval("counts(2)") == [1]
        nb.run("os.environ.clear(); os.environ.update(before)")
