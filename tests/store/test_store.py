"""These tests write, resume and read results with `nbpar.map(..., to=)` and `nbpar.load`."""

import os
import random
import signal

import pytest
from support import marks
from support.kernel import Kernel, running, wait_until

pytestmark = pytest.mark.once


#: `work` notes each call in a file, and fails on the items that the file "bad" lists.
WORK = """
import numpy as np
def work(x):
    with open("calls", "a") as file:
        file.write(f"{x} ")
    if os.path.exists("bad") and str(x) in open("bad").read().split():
        raise ValueError(x)
    return {"x": x, "a": np.full(x * 1000, x, np.int64)}
def calls():
    if not os.path.exists("calls"):
        return []
    found = sorted(map(int, open("calls").read().split()))
    os.remove("calls")
    return found
def right(results, items):
    return [(r["x"], r["a"].tolist()) for r in results] == [(x, [x] * x * 1000) for x in items]
"""


@pytest.mark.cluster_sample
def test_results_are_lazy_and_the_second_call_computes_nothing(nb, tmp_path):
    nb.run(WORK)
    first = nb.run("results = nbpar.map(work, range(30), to='out')\nresults")
    assert (first.value, first.stderr) == ("<30 results in 'out'>", "")
    assert (
        nb.eval("right(results, range(30)), right(results[::-7], range(29, -1, -7))") == (True,) * 2
    )
    assert nb.eval("calls()") == list(range(30))
    again = nb.run("right(nbpar.map(work, list(range(30)), to='out'), range(30)), calls()")
    assert again.result == (True, [])
    assert "already has every result" in again.stderr
    assert nb.eval("loaded = nbpar.load('out')\nos.chdir('..')\nright(loaded, range(30))")
    assert len(list((tmp_path / "out").iterdir())) <= 7


def test_writing_to_a_result_changes_only_that_copy(nb):
    nb.run(f"{WORK}\nresults = nbpar.map(work, [1, 50], to='out')")
    assert nb.eval("for r in results: r['a'] += 1\nright(results, [1, 50])")


def test_every_kind_of_input_and_none(nb):
    nb.run("import numpy as np, pathlib")
    assert nb.eval("list(nbpar.map(pow, np.arange(3).tolist(), iter([2] * 9), to='a'))") == [
        0,
        1,
        4,
    ]
    assert nb.eval("list(nbpar.map(int, np.arange(3), to=pathlib.Path('b/c')))") == [0, 1, 2]
    assert nb.eval("list(nbpar.map(print, [], to='d')), list(nbpar.load('d'))") == ([], [])
    assert nb.eval("list(nbpar.map(print, iter([]), to='e')), len(nbpar.load('e'))") == ([], 0)
    assert nb.eval("list(nbpar.map(lambda x: None, 'ab', to='f'))") == [None, None]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("items", ["range(10, 30)", marks.full("iter(range(10, 30))")])
@pytest.mark.full
def test_a_resumed_call_computes_what_failed_and_names_true_indices(nb, tmp_path, workers, items):
    nb.run(WORK)
    call = f"nbpar.map(work, {items}, to='out', workers={workers}"
    (tmp_path / "bad").write_text("10 17 18 25")
    collected = nb.run(f"results = {call}, errors='collect')\nresults.missing, repr(results[7])")
    assert collected.result == ([0, 7, 8, 15], "ValueError(17)")
    assert "4 of 20 results are missing (items 0, 7-8, 15)" in nb.run("nbpar.load('out')").stderr
    assert "Item 7 is missing" in nb.fail("nbpar.load('out')[7]", "NbparError").message

    (tmp_path / "bad").write_text("25")
    nb.run("calls()")
    failed = nb.fail(f"{call}, retries=1)", "ValueError")
    assert "Raised on item 15 (25)" in failed.traceback
    assert "19 results are safe in 'out'" in failed.traceback
    assert nb.eval("calls(), sys.last_value.partial[8]['x'], len(sys.last_value.partial)") == (
        [10, 17, 18, 25, 25],
        18,
        19,
    )

    (tmp_path / "bad").write_text("18 25")
    assert nb.eval(f"repr({call}, errors='collect')[15]), calls()") == ("ValueError(25)", [25])
    (tmp_path / "bad").unlink()
    assert nb.eval(f"right({call}), range(10, 30)), calls()") == (True, [25])


def test_an_iterator_that_fails_leaves_results_that_say_they_are_unfinished(nb):
    nb.fail("nbpar.map(abs, (1 // (3 - n) for n in range(9)), to='out')", "ZeroDivisionError")
    reply = nb.run("list(nbpar.load('out'))")
    assert reply.result == [0, 0, 1]
    assert "3 results, with an unknown number missing" in reply.stderr


def test_seeded_results_do_not_depend_on_where_a_call_stopped(nb, tmp_path):
    nb.run(
        """
        import numpy as np, random
        rng = np.random.default_rng()
        def draw(i):
            if i % 3 == 1 and os.path.exists("bad"):
                raise ValueError
            return rng.random(), random.random()
        expected = nbpar.map(draw, range(12), seed=5)
        """
    )
    (tmp_path / "bad").touch()
    nb.run("nbpar.map(draw, range(12), seed=5, to='out', errors='collect')\nos.remove('bad')")
    nb.run("import shutil; shutil.copytree('out', 'copy'); rng.random()")
    assert nb.eval("nbpar.map(draw, range(12), seed=5, to='out') == expected")
    assert nb.eval("nbpar.map(draw, range(12), seed=5, to='copy', workers=0) == expected")
    assert "the seed" in nb.fail("nbpar.map(draw, range(12), to='out')", "NbparError").message


@pytest.mark.local("On a cluster, each worker has new files.")
def test_a_crashed_worker_names_its_item_and_adds_no_files(nb, tmp_path):
    nb.run("def work(i): return os._exit(3) if i in (4, 9, 14) and os.path.exists('bad') else i")
    (tmp_path / "bad").touch()
    nb.run("nbpar.map(work, range(16), to='out', errors='collect', workers=1)")
    assert (
        "on item 4"
        in nb.fail("nbpar.map(work, range(16), to='out', workers=1)", "WorkerDied").message
    )
    (tmp_path / "bad").unlink()
    assert nb.eval("list(nbpar.map(work, range(16), to='out', workers=1))") == list(range(16))
    assert len(list((tmp_path / "out").glob("*.data"))) == 1


@pytest.mark.full
def test_an_interrupt_keeps_what_finished_and_a_second_writer_is_refused(nb, tmp_path, script):
    nb.run(
        f"""{WORK}
def slow(x):
    while x == 3 and not os.path.exists("go"):
        time.sleep(0.01)
    return work(x)
"""
    )
    nb.start("nbpar.map(slow, range(8), to='out')")
    wait_until(lambda: sum(p.stat().st_size for p in tmp_path.glob("out/*.index")) >= 7 * 36)
    second = script("import nbpar\nprint(nbpar.load('out').missing)\nnbpar.map(abs, [1], to='out')")
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert second.stdout.strip() == "[3]"
    assert "Another nbpar.map is writing to 'out'" in second.stderr
    (tmp_path / "go").touch()
    nb.run("calls()")
    assert nb.eval("right(nbpar.map(slow, range(8), to='out'), range(8)), calls()") == (True, [3])


def test_a_second_writer_in_the_same_process_is_refused(nb):
    code = "nbpar.map(lambda x: nbpar.map(abs, [1], to='out'), [0], to='out', workers=0)"
    assert "Another nbpar.map" in nb.fail(code, "NbparError").message


@pytest.mark.local("On a cluster, each worker has new files.")
@marks.posix
@pytest.mark.parametrize("errors", ["raise", "collect"])
@pytest.mark.full
def test_a_full_disk_stops_the_call_and_loses_nothing(nb, tmp_path, errors):
    nb.run(
        f"""{WORK}
import resource
def limited(x):
    room = 400_000 if os.path.exists("full") else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    return work(x)
"""
    )
    (tmp_path / "full").touch()
    call = f"nbpar.map(limited, range(20), to='out', workers=1, errors={errors!r})"
    failed = nb.fail(call, "NbparError")
    assert "could not be written to 'out': File too large" in failed.message
    (tmp_path / "full").unlink()
    nb.run("calls()")
    assert nb.eval(f"right({call}, range(20)), calls()") == (True, list(range(10, 20)))


@pytest.mark.parametrize("item", [2, marks.full(25)])
def test_a_corrupt_record_is_reported_and_then_recomputed(nb, tmp_path, item):
    nb.run(f"{WORK}\nresults = nbpar.map(work, [2, 25, 3], to='out', workers=1)\ncalls()")
    at = [2, 25].index(item)
    nb.run(f"results[{at}];")
    (data,) = tmp_path.glob("out/*.data")
    with data.open("r+b") as file:
        file.seek(data.read_bytes().index(item.to_bytes(8, "little") * 100) + 50)
        file.write(b"\xff")
    assert f"Item {at} in 'out' is damaged" in nb.fail(f"results[{at}]", "NbparError").message
    assert "is damaged" in nb.fail("list(nbpar.load('out'))", "NbparError").message
    again = nb.run("right(nbpar.map(work, [2, 25, 3], to='out'), [2, 25, 3]), calls()")
    assert again.result == (True, [item])
    assert "1 damaged result" in again.stderr


def test_a_file_cut_short_after_loading_is_an_error_and_not_a_crash(nb, tmp_path):
    nb.run(f"{WORK}\nresults = nbpar.map(work, [30], to='out')")
    os.truncate(next(tmp_path.glob("out/*.data")), 100)
    assert "is damaged" in nb.fail("results[0]", "NbparError").message


def test_a_folder_that_nbpar_did_not_make_is_never_touched(nb, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis.tex").write_text("text")
    call = "nbpar.map(abs, [1], to={!r}, if_changed='restart')"
    assert "'thesis.tex'" in nb.fail(call.format("mine"), "NbparError").message
    assert "not a folder" in nb.fail(call.format("mine/thesis.tex"), "NbparError").message
    assert "not a folder of results" in nb.fail("nbpar.load('mine')", "NbparError").message
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["text"]
    nb.fail("nbpar.load('nowhere')", "FileNotFoundError")
    nb.fail("nbpar.map(abs, [1], to=3)", "TypeError")
    nb.fail("nbpar.map(abs, [1], if_changed='resume')", "TypeError")
    nb.fail("nbpar.map(abs, [1], to='out', if_changed='yes')", "ValueError")


def test_classes_from_cells_are_stored_by_name(nb):
    define = "import collections\nPoint = collections.namedtuple('Point', 'x y')"
    nb.run(f"{define}\nnbpar.map(lambda i: Point(i, 1), range(3), to='out')\ndel Point")
    assert "Run the cell that defines it" in nb.fail("nbpar.load('out')[0]", "NbparError").message
    nb.run(f"{define}\nresults = nbpar.load('out')")
    assert nb.eval("type(results[1]) is Point, nbpar.map(sum, results)") == (True, [1, 2, 3])
    failed = nb.fail("nbpar.map(lambda i: lambda: i, [0], to='no')", "TransferError")
    assert "stored by its name" in failed.message
    failed = nb.fail("nbpar.map(lambda i: (x for x in ()), [0], to='no')", "TransferError")
    assert "It holds a generator" in failed.message


@pytest.mark.full
def test_results_go_to_workers_to_their_workers_and_back(nb):
    nb.run(f"{WORK}\nresults = nbpar.map(work, [1, 2, 40], to='out')")
    nb.run("def inner(_): return nbpar.map(lambda r: len(r['a']), results, workers=1), results[1:]")
    reply = nb.run("sizes, back = nbpar.map(inner, [0])[0]\nsizes, right(back, [2, 40])")
    assert (reply.result, reply.stderr) == (([1000, 2000, 40000], True), "")
    assert nb.eval("list(nbpar.map(lambda r: r['x'], results, to='next'))") == [1, 2, 40]


@marks.linux
def test_keeping_many_results_holds_no_descriptors(nb):
    nb.run(
        """
        import numpy as np, psutil
        results = nbpar.map(lambda i: np.full(20_000, i), range(300), to="out")
        kept = list(nbpar.load("out"))
        """
    )
    assert nb.eval("psutil.Process().num_fds() < 150, int(kept[299][-1])") == (True, 299)
    assert not [file for file in nb.process.open_files() if file.path.endswith(".data")]
    assert nb.eval("open('/proc/self/maps').read().count(os.path.abspath('out'))") == 300


@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@marks.torch
@marks.linux
def test_a_stock_dataloader_takes_the_results_as_its_dataset(nb):
    nb.run(
        """
        import torch, warnings
        warnings.filterwarnings("ignore", ".*fork")
        results = nbpar.map(lambda i: (torch.full((2, 20_000), i).T, i), range(6), to="out")
        loader = torch.utils.data.DataLoader(results, 3, num_workers=2, multiprocessing_context="fork")
        """
    )
    assert nb.eval("[(x[:, -1, 1].tolist(), y.tolist()) for x, y in loader]") == [
        ([0, 1, 2],) * 2,
        ([3, 4, 5],) * 2,
    ]


KILLED = """
import nbpar, os, random, time
WORDS = {"red", "green", "blue", "black"}
def value(i):
    return i, sorted(WORDS)[i % 4], random.Random(i).randbytes(i * 7919 % 150_000)
def work(i):
    # However late the kill comes, work is left for the next kernel.
    time.sleep(0.002 if i < int(os.environ["STOP"]) else 60)
    return value(i)
"""


@marks.posix
@pytest.mark.parametrize("kills", [3, 20])
@pytest.mark.full
def test_kernels_killed_at_random_moments_give_the_serial_results(tmp_path, kills):
    chance, count = random.Random(6), 40 * (kills + 1)

    def stored():
        return sum(path.stat().st_size // 36 for path in tmp_path.glob("out/*.index"))

    for turn in range(kills + 1):
        kernel = Kernel(tmp_path, {"STOP": str(40 * (turn + 1))}, load=False)
        try:
            kernel.run("\n" * turn + KILLED)
            items = chance.choice([f"range({count})", f"iter(range({count}))"])
            call = f"nbpar.map(work, {items}, to='out', workers=2)"
            if turn == kills:
                before = stored()
                missing = kernel.eval("len(nbpar.load('out').missing)")
                assert kernel.eval(f"list({call}) == [value(i) for i in range({count})]")
                assert 0 < stored() - before == missing
                break
            # Some die while the folder is being opened, the others while the workers write.
            goal = stored() + chance.choice([0, chance.randint(1, 20), chance.randint(1, 20)])
            kernel.start(f"print('now', flush=True)\n{call}")
            kernel.listen(until=lambda reply: reply.stdout)
            wait_until(lambda goal=goal: stored() >= goal)
            family = kernel.descendants()
            kernel.process.send_signal(signal.SIGKILL)
            wait_until(lambda family=family: not running(family))
        finally:
            kernel.close()
    assert len(list(tmp_path.glob("out/*.data"))) <= 4


def test_stored_results_are_not_restarted_from_themselves(nb):
    nb.run("stored = nbpar.map(abs, [-1, -2], to='r')")
    assert (
        "another folder"
        in nb.fail("nbpar.map(str, stored, to='r', if_changed='restart')", "NbparError").message
    )
    assert nb.eval("list(nbpar.load('r'))") == [1, 2]
