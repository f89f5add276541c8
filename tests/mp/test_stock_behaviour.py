"""These tests check that programs which work with stock multiprocessing work after `install`."""

import pytest
from support import first_cells, marks

pytestmark = [
    pytest.mark.local("Pools, processes and loaders stay on the kernel's machine."),
    pytest.mark.once,
]


@pytest.fixture
def nb(nb):
    nb.run(first_cells.MULTIPROCESSING)
    nb.run("import multiprocessing as mp, multiprocessing.pool, pickle\n%nbpar install")
    return nb


def test_a_pools_workers_know_who_they_are_until_the_pool_ends(nb):
    nb.run(
        """
        def remember(barrier):
            global meet, number
            meet, number = barrier.wait, mp.current_process()._identity[0]
        def who(_):
            meet(30)
            me = mp.current_process()
            return number - first, me.name == f"PoolWorker-{number}", me.daemon, mp.parent_process().pid
        first = mp.Process()._identity[0]
        """
    )
    pid = nb.process.pid
    for start in (1, 3):
        cell = "with mp.Pool(2, remember, [mp.Barrier(2)]) as pool: got = pool.map(who, 'ab', 1)\nsorted(got)"
        assert nb.eval(cell) == [(start, True, True, pid), (start + 1, True, True, pid)]
    assert nb.eval("nbpar.spawn(lambda _: mp.current_process()._identity)") == [(), ()]


@pytest.mark.full
def test_a_replacement_gets_a_new_number(nb):
    cell = """
        with mp.Pool(1, maxtasksperchild=1) as pool:
            got = pool.map(lambda _: mp.current_process()._identity[0], range(3), 1)
        [number - got[0] for number in got]
        """
    assert nb.eval(cell) == [0, 1, 2]


@pytest.mark.full
@marks.needs("multiprocess")
def test_the_multiprocess_package_knows_the_number_too(nb):
    cell = """
        import multiprocess
        with multiprocess.Pool(1) as pool: got = pool.apply(lambda: multiprocess.current_process()._identity)
        got == pool._pool[0]._identity
        """
    assert nb.eval(cell)


@pytest.mark.full
def test_a_pools_workers_are_active_children(nb):
    nb.run("pool = mp.Pool(2); pid = pool.apply(os.getpid); children = list(pool._pool)")
    assert nb.eval(
        "set(children) <= set(mp.active_children()), pid in [c.pid for c in children]"
    ) == (True, True)
    assert nb.eval("mp.connection.wait([c.sentinel for c in children], 0)") == []
    nb.run("pool.close(); pool.join()")
    assert nb.eval("len(mp.connection.wait([c.sentinel for c in children], 0))") == 2
    assert (
        nb.eval("[(c.exitcode, c in mp.active_children()) for c in children]") == [(0, False)] * 2
    )


@pytest.mark.full
@marks.posix
def test_a_worker_can_be_ended_through_its_process(nb):
    nb.run(
        """
        began = mp.Event()
        pool = mp.Pool(1); [child] = pool._pool
        late = pool.apply_async(lambda: began.set() or time.sleep(60))
        began.wait(30); child.terminate(); child.join(30)
        """
    )
    assert nb.eval("child.exitcode") == -15
    nb.fail("with pool: late.get(30)", "WorkerDied")


NOT_DAEMONIC = "class Free(mp.Process):\n  daemon = property(lambda _: False, lambda *_: None)\n"
SUBCLASSES = {
    "its own queues": "class Mine(mp.pool.Pool):\n  def _setup_queues(self): self._inqueue = self._outqueue = None\npool = Mine(1)",
    "its own process": f"{NOT_DAEMONIC}class Mine(mp.pool.Pool):\n  def Process(self, ctx, **more): return Free(**more)\npool = Mine(1)",
    "its own context": f"{NOT_DAEMONIC}class Mine(mp.context.SpawnContext): Process = Free\npool = mp.pool.Pool(1, context=Mine())",
}


@pytest.mark.full
@pytest.mark.parametrize("kind", SUBCLASSES)
def test_a_pool_subclass_runs_a_cells_code_and_survives_a_crash(nb, kind):
    nb.run(SUBCLASSES[kind])
    assert nb.eval("pool.map_async(scale, [Point(1)]).get(30) == [Point(10)]")
    assert nb.eval("pool.apply(lambda: mp.current_process().daemon)") == ("queues" in kind)
    nb.fail("with pool: pool.map_async(crash_on, [2]).get(30)", "WorkerDied")


@pytest.mark.full
def test_a_pool_whose_processes_have_their_own_run_method_keeps_it(nb):
    cell = """
        class Marked(mp.Process):
            def run(self): os.environ["MARK"] = "set"; super().run()
        class Mine(mp.pool.Pool):
            Process = staticmethod(lambda ctx, **more: Marked(**more))
        with Mine(1) as pool: got = pool.apply(os.getenv, ["MARK"])
        got
        """
    assert nb.eval(cell) == "set"


@pytest.mark.full
@marks.needs("joblib")
def test_joblibs_multiprocessing_backend(new_kernel):
    nb = new_kernel()  # joblib starts a process that lasts as long as the kernel.
    nb.run(first_cells.MULTIPROCESSING)
    nb.run("%nbpar install")
    cell = """
        import joblib
        run = joblib.Parallel(2, backend="multiprocessing", timeout=30)
        run(joblib.delayed(scale)(Point(i)) for i in range(9)) == [Point(10 * i) for i in range(9)]
        """
    assert nb.eval(cell)


@pytest.mark.full
@pytest.mark.parametrize(("most", "files"), [(None, 1), (1, 3)])
def test_a_worker_runs_its_finalizers_before_it_leaves(nb, most, files):
    cell = f"""
        def note(): open(f"{{os.getpid()}}.done", "w").close()
        def work(_): mp.util.Finalize(None, note, exitpriority=1)
        pool = mp.Pool(1, maxtasksperchild={most}); pool.map(work, range(3), 1); pool.close(); pool.join()
        len(os.listdir())
        """
    assert nb.eval(cell) == files


@pytest.mark.full
def test_what_a_replaced_worker_has_put_in_a_queue_arrives(nb):
    cell = """
        queue = mp.Queue()
        with mp.Pool(1, maxtasksperchild=1) as pool:
            pool.apply(lambda: queue.put(bytes(3_000_000)))
            got = len(queue.get(timeout=30))
        got
        """
    assert nb.eval(cell) == 3_000_000


@pytest.mark.full
def test_a_pool_whose_initializer_never_returns_can_be_terminated(nb):
    cell = """
        began = mp.Event()
        with mp.Pool(1, lambda: began.set() or time.sleep(600)) as pool: began.wait(30)
        pool._pool[0].is_alive()
        """
    assert nb.eval(cell) is False


@marks.posix
@pytest.mark.parametrize(
    ("item", "count"),
    [("i", 3000), pytest.param("Point(i)", 1000, marks=[pytest.mark.full, marks.linux])],
)
def test_a_process_can_be_joined_before_its_queue_is_read(nb, item, count):
    cell = f"""
        def fill(queue):
            for i in range({count}): queue.put({item})
        queue = mp.Queue(); child = mp.Process(target=fill, args=[queue], daemon=True)
        child.start(); child.join(30)
        child.exitcode, [queue.get() for _ in range({count})] == [{item} for i in range({count})]
        """
    assert nb.eval(cell) == (0, True)


@marks.linux
@pytest.mark.full
@pytest.mark.parametrize(("duplex", "count"), [(False, 600), (True, 200)])
def test_a_pipe_holds_as_many_objects_as_a_standard_one(nb, duplex, count):
    cell = f"""
        reader, writer = mp.Pipe({duplex})
        os.set_blocking(writer.fileno(), False)  # A full pipe then raises.
        for i in range({count}): writer.send(Point(i))
        got = [reader.recv().x for _ in range({count})]
        got == list(range({count})), os.fstat(reader._mailbox.value).st_blocks
        """
    assert nb.eval(cell) == (True, 0)


@pytest.mark.full
@pytest.mark.parametrize("base", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_a_queue_subclass_keeps_its_attributes_and_carries_a_cells_objects(nb, base):
    cell = f"""
        class Counting(mp.queues.{base}):
            def __init__(self):
                super().__init__(ctx=mp.get_context())
                self.count = mp.Value("i", 0)
            def put(self, item):
                self.count.value += 1
                super().put(item)
        there, back = Counting(), Counting()
        child = mp.Process(target=lambda: back.put(there.get().scaled())); child.start()
        there.put(Point(2)); child.join(30)
        child.exitcode == 0 and (back.get(), back.count.value)
        """
    assert nb.eval(cell) == (20, 1)


@pytest.mark.full
def test_a_queue_subclass_can_handle_its_own_errors(nb):
    cell = """
        import queue, threading
        refused = queue.Queue()
        class Careful(mp.queues.Queue):
            def _on_queue_feeder_error(self, error, item): refused.put(type(error).__name__)
        careful = Careful(ctx=mp.get_context())
        careful.put(threading.Lock()); careful.put("fine")
        refused.get(timeout=30), careful.get(timeout=30)
        """
    assert nb.eval(cell) == ("TypeError", "fine")


@pytest.mark.full
def test_a_manager_of_the_users_own_takes_a_cells_objects_and_standard_clients(nb):
    cell = """
        from multiprocessing.managers import BaseManager
        class Tool:
            def use(self, point): return point.scaled()
            def half(self): return __import__("fractions").Fraction(1, 2)
        class Mine(BaseManager): pass
        Mine.register("Tool", Tool)
        with Mine() as manager:
            standard = Mine(manager.address); standard.connect()
            got = manager.Tool().use(Point(2)), str(standard.Tool().half())
        got
        """
    assert nb.eval(cell) == (20, "1/2")
