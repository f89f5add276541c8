"""These tests cause faults from outside a call: kills, interrupts, limits, floods and threads."""

import random
from pathlib import Path

import pytest
from support import faults, marks
from support.kernel import running, wait_until

pytestmark = [pytest.mark.once, pytest.mark.local("It looks for leftovers of the local pool.")]

#: The quick tier has each scenario with one entry point, and takes the entry points in turn.
SCENARIOS = [
    (scenario, entry) if column == row % len(faults.ENTRIES) else marks.full(scenario, entry)
    for row, scenario in enumerate(faults.SCENARIOS)
    for column, entry in enumerate(faults.ENTRIES)
]


@pytest.fixture
def nb(nb):
    nb.run(faults.FIRST_CELL)
    return nb


@pytest.mark.parametrize(("scenario", "entry"), SCENARIOS)
def test_a_fault_from_outside(nb, scenario, entry, request):
    scenario(nb, entry, random.Random(request.node.name))
    faults.assert_recovered(nb, entry)


@pytest.mark.parametrize("entry", ["imap", "pool_imap"])
@pytest.mark.parametrize("scenario", [faults.fail_in_the_input, faults.interrupt_a_hang])
def test_a_fault_in_a_lazy_call(nb, scenario, entry):
    scenario(nb, entry, random.Random(0))
    faults.assert_recovered(nb, entry)


@pytest.mark.parametrize(
    ("entry", "stage"),
    [(entry, "pickle") for entry in faults.ENTRIES]
    + [("magic", "unpickle result"), ("map", "unpickle result")],
)
def test_a_hang_in_the_kernel_can_be_interrupted(nb, entry, stage):
    faults.interrupt_a_hang(nb, entry, None, stage)
    faults.assert_recovered(nb, entry)


@pytest.mark.parametrize(
    ("make", "hang"),
    [
        ("nbpar.Executor(2)", "list(held.map(cause_fault, ['hang'] * 9))"),
        ("ctx.Pool(2)", "held.map(cause_fault, ['hang'] * 9)"),
        ("ctx.Pool(2)", "list(held.imap(cause_fault, iter(lambda: 'hang', None)))"),
    ],
)
def test_an_interrupt_stops_the_cells_calls_and_leaves_the_pool_usable(nb, tmp_path, make, hang):
    nb.run(f"held = {make}")
    nb.run(
        """
        def patient():
            while not os.path.exists("go"): time.sleep(0.01)
            return 7
        earlier = held.submit(patient).result if hasattr(held, "submit") else held.apply_async(patient).get
        """
    )
    nb.start(hang)
    nb.listen(lambda reply: "hanging" in reply.stdout)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert nb.eval("list(held.map(work, [1, 2]))") == [2, 4]
    (tmp_path / "go").touch()
    assert nb.eval("with held: got = earlier(30)\ngot, leftovers()") == (7, {})


def test_a_flood_from_another_thread_is_cut(nb):
    faults.assert_cut(nb.run("in_threads(lambda: by_map(print_lines, [20_000] * 2))"), 40_000)


def test_an_endless_flood_can_be_interrupted(nb):
    nb.start("by_pool(print_lines, [10**8] * 2)")
    nb.listen(lambda reply: reply.stdout.count("\n") > 1000)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    faults.assert_recovered(nb, "pool")


@pytest.mark.full
def test_a_restart_waits_for_no_work_and_leaves_nothing(new_kernel, tmp_path):
    nb = new_kernel(load=False)
    nb.run("import atexit\natexit.register(lambda: open('exited', 'w').close())\n%load_ext nbpar")
    nb.run(faults.FIRST_CELL)
    nb.run(
        """
        executor, pool, lazy = nbpar.Executor(1), ctx.Pool(1), nbpar.imap(cause_fault, ["", "hang"], workers=1)
        executor.submit(cause_fault, "hang"), pool.apply_async(cause_fault, ["hang"]), next(lazy)
        """
    )
    nb.start("%%nbpar -n 1\nprint('magic', flush=True); time.sleep(60)")
    nb.listen(lambda reply: "magic" in reply.stdout)
    family = [nb.process, *nb.descendants()]
    assert len(family) > 4
    nb.manager.shutdown_wait_time = 40  # Past that Jupyter kills the kernel, and no file is made.
    nb.manager.restart_kernel()
    assert (tmp_path / "exited").exists()
    wait_until(lambda: not running(family), 2)
    nb.client.wait_for_ready(60)
    assert nb.eval("%load_ext nbpar\nimport nbpar\nnbpar.map(abs, [-1])") == [1]


@marks.posix
@pytest.mark.full
def test_256_descriptors(new_kernel):
    nb = new_kernel()
    nb.run("import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    nb.run(f"{faults.FIRST_CELL}\nnbpar.configure(workers=4)")
    nb.run("items = [np.full(20_000, i) for i in range(300)]")
    for entry in ("map", "executor", "pool", "pool_imap"):
        nb.run(f"kept = by_{entry}(work, items)")
        assert nb.eval("[int(a[-1]) for a in kept], leftovers()") == (list(range(0, 600, 2)), {})
    nb.run("%%nbpar --out kept\nkept = [work(item) for item in nbpar.shard(items)]")
    assert nb.eval("sum(map(len, kept)), leftovers()") == (300, {})


@marks.posix
@pytest.mark.full
def test_running_out_of_descriptors_at_any_step_is_an_error_that_says_so(new_kernel):
    nb = new_kernel()
    nb.run("import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    nb.run(f"{faults.FIRST_CELL}\nnbpar.configure(workers=2)")
    nb.run(
        """
        def starved(by, free):
            held = []
            with contextlib.suppress(OSError):
                while True: held.append(os.dup(0))
            for _ in range(free): os.close(held.pop())
            try: return [int(a[-1]) for a in by(work, [big(1, 1), big(1, 2)])] == [2, 4]
            except nbpar.NbparError as error: return "descriptors" in str(error) or repr(error)
            except Exception as error: return repr(error)
            finally:
                for fd in held: os.close(fd)
        """
    )
    for entry in faults.ENTRIES:
        faults.assert_recovered(nb, entry)
        outcomes = nb.eval(f"{{free: starved(by_{entry}, free) for free in range(20)}}")
        assert outcomes == dict.fromkeys(range(20), True), entry
        faults.assert_recovered(nb, entry)


@marks.linux
@pytest.mark.full
def test_a_64_mb_dev_shm(confined_script):
    done = confined_script(
        f"""
        import pathlib, shutil, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from support import faults, kernel
        nb = kernel.Kernel(pathlib.Path.cwd())
        nb.run(faults.FIRST_CELL + "nbpar.configure(workers=2); data = big(80)")
        for entry in faults.ENTRIES:
            print(nb.eval(f"[int(a[-1]) for a in by_{{entry}}(work, [data, data])], leftovers()"))
        nb.close()
        print(shutil.disk_usage("/dev/shm").total >> 20)
        """
    )
    assert done.stdout == "([2, 2], {})\n" * 4 + "64\n", done.stderr
