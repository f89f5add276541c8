"""These tests use the processes, queues, pipes and locks of `nbpar.get_context()`."""

import glob
import os
import tempfile

import pytest
from support import first_cells, marks
from support.kernel import running, wait_until

pytestmark = pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")


@pytest.fixture
def nb(nb):
    nb.run(first_cells.MULTIPROCESSING)
    return nb


@pytest.mark.smoke
def test_a_process_with_every_kind_of_shared_object(nb):
    reply = nb.run(
        """
        def work(inbox, outbox, end, go, lock, count, table):
            go.wait()
            with lock: count.value += 1
            table["seen"] = item = inbox.get()
            outbox.put(scale(item)); end.send(Point(np.ones(100_000)))
            print("done", flush=True); sys.exit(4)
        with ctx.Manager() as manager:
            ours, theirs = ctx.Pipe()
            args = ctx.JoinableQueue(), ctx.SimpleQueue(), theirs, ctx.Event(), ctx.Lock(), ctx.Value("i"), manager.dict()
            args[0].put(Point(2))
            process = ctx.Process(target=work, args=args, name="helper"); process.start()
            theirs.close(); alive = process.is_alive(); args[3].set()
            got = args[1].get() == Point(20), int(ours.recv().x.sum())
            process.join()
            try: ours.recv()
            except EOFError: facts = alive, *got, args[5].value, args[6]["seen"] == Point(2), process.exitcode
        facts
        """
    )
    assert reply.result == (True, True, 100_000, 1, True, 4)
    assert (reply.stdout, reply.stderr) == ("[helper] done\n", "")


@pytest.mark.once
def test_a_class_reaches_a_sibling_that_never_had_it(nb):
    nb.run("a, b = ctx.Queue(), ctx.Queue()")
    nb.run(
        "ps = [ctx.Process(target=f) for f in (lambda: a.put(Point(3)), lambda: b.put(a.get().scaled()))]"
    )
    assert (
        nb.eval("[p.start() for p in ps]; got = b.get(timeout=30); [p.join() for p in ps]; got")
        == 30
    )


@pytest.mark.parametrize(
    ("target", "code", "shown"),
    [
        ("lambda: 1 / 0", 1, "ZeroDivisionError"),
        pytest.param(
            "lambda: __import__('ctypes').string_at(8)", -11, "SIGSEGV", marks=marks.posix
        ),
        (
            "lambda bad=type('Bad', (), {'__reduce__': lambda _: (int, ('x',))})(): 0",
            1,
            "could not be rebuilt",
        ),
    ],
)
@pytest.mark.once
def test_a_childs_failure_appears_in_the_cell(nb, target, code, shown):
    reply = nb.run(f"p = ctx.Process(target={target}); p.start(); p.join(); p.exitcode")
    assert reply.result == code
    assert shown in reply.stderr


@pytest.mark.once
def test_start_and_put_raise_in_the_caller(nb):
    nb.run("lock = threading.Lock()")
    assert (
        "`lock`"
        in nb.fail("ctx.Process(target=print, args=(lock,)).start()", "TransferError").message
    )
    nb.run("q = ctx.Queue(1)")
    nb.fail("q.put(Point(lock))", "TransferError")
    assert nb.eval("q.put(1, timeout=5); q.get()") == 1


@pytest.mark.once
def test_processes_that_never_start_are_not_started_for_ever(nb):
    nb.run("class Bad:\n  def __reduce__(self): return int, ('x',)")
    cell = "for n in range(50): p = ctx.Process(target=id, args=(Bad(),)); p.start(); p.join()"
    assert "invalid literal" in nb.fail(cell, "ForkBombError").message
    assert nb.eval("n") <= 10


def test_terminate(nb):
    reply = nb.run(
        "p = ctx.Process(target=time.sleep, args=(60,)); p.start(); p.terminate(); p.join(); p.exitcode"
    )
    assert (reply.result, reply.stderr) == (-15, "")


@marks.posix
def test_an_interrupt_reaches_the_cells_processes(nb):
    nb.start("p = ctx.Process(target=lambda: print('up') or time.sleep(60)); p.start(); p.join()")
    nb.listen(lambda reply: reply.stdout)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert nb.eval("p.join(10); p.exitcode") == 1


@pytest.mark.once
def test_an_interrupted_start_leaves_no_process(script):
    done = script(
        """
        import signal, threading, nbpar
        start, threads = threading.Thread.start, []

        def interrupt_and_start(thread):
            if thread.name == "nbpar-process":
                threads.append(thread)
                signal.raise_signal(signal.SIGINT)
            start(thread)

        threading.Thread.start = interrupt_and_start
        try:
            nbpar.get_context().Process(target=lambda: threading.Event().wait(40)).start()
        except KeyboardInterrupt:
            threads[0].join(20)
            print(threads[0].is_alive())
        """
    )
    assert done.stdout == "False\n", done.stderr


def test_the_contexts_objects_work_in_a_rank_cell(nb):
    nb.run("count, q, manager = ctx.Value('i'), ctx.Queue(), ctx.Manager(); seen = manager.list()")
    reply = nb.run(
        "%%nbpar\nwith count.get_lock(): count.value += 1\nq.put(rank); seen.append(rank)"
    )
    assert reply.stderr == ""
    assert nb.eval(
        "count.value, sorted([q.get(timeout=9), q.get(timeout=9)]), sorted(seen), manager.shutdown()"
    ) == (2, [0, 1], [0, 1], None)


@marks.posix
@pytest.mark.once
def test_a_full_queue_holds_few_descriptors(nb):
    nb.run(
        "import psutil\nq = ctx.Queue(); before = psutil.Process().num_fds()\nfor i in range(400): q.put(np.full(30_000, i))"
    )
    assert nb.eval("psutil.Process().num_fds() - before") < 50
    assert nb.eval("[int(q.get()[-1]) for _ in range(400)]") == list(range(400))


@pytest.mark.once
def test_a_worker_needs_no_process_to_limit_its_threads(script):
    done = script(
        """
        import nbpar
        nbpar.configure(max_procs=1, threads=2, workers=1)
        process = nbpar.get_context().Process(target=int)
        process.start(), process.join()
        print(process.exitcode)
        """
    )
    assert done.stdout == "0\n", done.stderr


def test_the_guards_cover_processes(nb):
    nb.run(
        "nbpar.configure(max_procs=4)\nps = [ctx.Process(target=time.sleep, args=(20,)) for _ in range(9)]"
    )
    nb.fail("for p in ps: p.start()", "ForkBombError")
    nb.run("for p in ps[:4]: p.kill(); p.join()\nnbpar.configure(max_memory='300MB')")
    nb.fail(
        "p = ctx.Process(target=lambda: [b'x' * (600 << 20), time.sleep(20)]); p.start(); p.join()",
        "MemoryLimitError",
    )


@pytest.mark.once
@pytest.mark.full
def test_background_work_gets_one_dashboard_a_cell(nb):
    reply = nb.run(
        "for _ in range(2): p = ctx.Process(target=time.sleep, args=(0.9,)); p.start(); p.join()"
    )
    assert reply.displays[-1]["text/plain"].startswith("nbpar: 2 processes in")
    assert sum(message["msg_type"] == "display_data" for message in reply.messages) == 2


@marks.linux
@pytest.mark.alone
@pytest.mark.full
def test_a_killed_kernel_leaves_no_semaphore_or_socket(new_kernel):
    nb = new_kernel()
    nb.run("ctx = nbpar.get_context(); lock, manager = ctx.Lock(), ctx.Manager()")
    nb.run("%%nbpar -n 1\nimport sys; sys.held = nbpar.get_context().Queue()")
    family = nb.descendants()

    def named():
        return glob.glob(f"/dev/shm/sem.nbpar-{family[0].pid}-*") + glob.glob(
            os.path.join(tempfile.gettempdir(), f"nbpar-{family[0].pid}-*")
        )

    assert len(named()) == 5
    os.killpg(nb.process.pid, 9)
    wait_until(lambda: not running(family) and not named(), 2)


@pytest.mark.full
def test_a_script_waits_for_its_children(script):
    done = script(
        """
        import time, nbpar
        nbpar.get_context().Process(target=lambda: time.sleep(0.3) or print("child"), name="p").start()
        nbpar.Executor(1).submit(lambda: time.sleep(0.6) or print("call"))
        """,
        "-Werror",
    )
    assert (sorted(done.stdout.splitlines()), done.stderr) == (["[p] child", "[worker 0] call"], "")


@pytest.mark.once
def test_sending_while_another_thread_imports_multiprocess(script, tmp_path):
    (tmp_path / "multiprocess").mkdir()
    (tmp_path / "multiprocess/__init__.py").write_text("from . import context")
    (tmp_path / "multiprocess/context.py").write_text(
        "import __main__\n__main__.halfway.set()\n__main__.sent.wait(60)"
    )
    done = script(
        """
        import threading, nbpar
        halfway, sent = threading.Event(), threading.Event()
        queue = nbpar.get_context().SimpleQueue()
        threading.Thread(target=__import__, args=("multiprocess",), daemon=True).start()
        halfway.wait(60)
        queue.put(lambda: 7)
        sent.set()
        print(queue.get()())
        """
    )
    assert done.stdout == "7\n", done.stderr
