"""These tests check what only a cluster has. Most other tests run there with `--on-cluster`."""

import re
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from support import marks, meters
from support.dashboard import WAIT, views
from support.dask_cluster import HOSTS
from support.kernel import running, wait_until

pytestmark = [marks.needs("distributed"), pytest.mark.cluster_only]

HOST = "os.environ['NBPAR_HOST']"
SENT = "nbpar.cluster.connected[0].bytes_sent()"
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _both_hosts(dask_cluster):
    dask_cluster.dask_workers()


@pytest.fixture
def _forget_lost_hosts(nb):
    """Disconnect after the test, since a host that was lost lately would be placed last."""
    yield
    if not nb.busy:
        nb.run("nbpar.shutdown()")


def lose(dask_cluster, host):
    """Kill the host's Dask worker, and return the processes that nbpar had started there."""
    worker = dask_cluster.dask_workers()[host]
    family = worker.children(recursive=True)
    worker.kill()
    return family


def segments_on(dask_cluster):
    """Return the sizes of the large segments that the Dask workers hold."""
    held = [
        s for w in dask_cluster.dask_workers().values() for s in meters.segment_descriptors(w.pid)
    ]
    return [status.st_size // MIB for status in held if status.st_size >= MIB]


def test_a_client_from_the_notebook_serves_every_entry_point(nb, dask_cluster):
    nb.run(
        f"""
        from distributed import Client
        nbpar.configure(on=None, workers=None)
        client = Client({dask_cluster.address!r}, direct_to_workers=True)
        def host(_): return os.environ.get('NBPAR_HOST')
        """
    )
    everywhere = ["north", "north", "south", "south"]
    assert nb.eval(f"%%nbpar --on client\n{HOST}") == everywhere
    assert nb.eval("nbpar.spawn(host, on=client)") == everywhere
    assert set(nb.eval("nbpar.map(host, range(9), workers=99, on=client)")) <= set(HOSTS)
    assert set(nb.eval("list(nbpar.imap(host, range(9), on=client))")) <= set(HOSTS)
    nb.run("%nbpar config --on client")
    assert nb.eval("nbpar.spawn(host)") == everywhere
    assert nb.eval("%%nbpar -n 1 --on local\n[host(0)]") == [[None]]
    assert nb.eval("nbpar.spawn(host, workers=0)") == [None]
    assert nb.eval("with nbpar.Executor(1) as e: found = e.submit(host, 0).result()\n[found]") == [
        None
    ]
    assert re.search(
        r"cluster +tcp://\S+ 4 warm, 0 busy, on 2 hosts", nb.run("%nbpar status").stdout
    )
    assert nb.eval("client.submit(abs, -1).result()") == 1

    nb.run("client.close()")
    assert "client is closed" in nb.fail("nbpar.spawn(host)", "NbparError").message
    nb.run("nbpar.shutdown()")
    wait_until(lambda: not dask_cluster.started_by_nbpar())


@pytest.mark.parametrize(
    ("cell", "error", "advice"),
    [
        ("%%nbpar --on client\n1", "UsageError", "the notebook has no `client`"),
        ("%%nbpar --on os\n1", "UsageError", "--on must be a Dask client"),
        ("%%nbpar --on $os\n1", "UsageError", "no $ or braces"),
        ("nbpar.map(abs, [1], on=4)", "OptionError", "as in on=client"),
        ("nbpar.map(abs, [1], on='client')", "OptionError", "as in on=client"),
    ],
)
@pytest.mark.full
def test_misuse_shows_the_right_form(nb, cell, error, advice):
    assert advice in nb.fail(cell, error).message


def test_without_dask_the_error_gives_the_install_command():
    code = "import sys, nbpar; sys.modules['distributed'] = None; nbpar.map(abs, [1], on='127.0.0.1:1')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert 'pip install "nbpar[dask]"' in done.stderr


@pytest.mark.full
def test_waits_are_bounded_and_ranks_start_together_or_not_at_all(nb, tmp_path):
    nb.run("import dask\nnbpar.map(abs, [1])")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for call, advice in {
            "nbpar.spawn(lambda rank: open('ran', 'w').close(), workers=5)": "the cluster has 4 slots",
            f"nbpar.map(abs, [1], on='127.0.0.1:{deaf.getsockname()[1]}')": "could not be used",
        }.items():
            cell = f"with dask.config.set({{'distributed.comm.timeouts.connect': '1s'}}): {call}"
            assert advice in nb.fail(cell, "NbparError").message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "undo", "advice"),
    [
        (
            "sys.hidden = sys.modules.pop('nbpar', None); sys.modules['nbpar'] = None",
            "del sys.modules['nbpar']; sys.hidden and sys.modules.update(nbpar=sys.hidden)",
            "lacks nbpar.*-m pip install FOLDER_OR_URL",
        ),
        (
            "import nbpar; sys.hidden, nbpar.__version__ = nbpar.__version__, '0.0.1'",
            "import nbpar; nbpar.__version__ = sys.hidden",
            "has nbpar 0.0.1, and the notebook",
        ),
        (
            "sys.hidden, sys.version_info = sys.version_info, (3, 99, 0)",
            "sys.version_info = sys.hidden",
            "has Python 3.99, and the notebook",
        ),
    ],
    ids=["missing", "version", "python"],
)
def test_an_unfit_host_is_reported_before_any_work(
    nb, dask_cluster, tmp_path, change, undo, advice
):
    nb.run(
        f"""
        from distributed import Client
        client = Client({dask_cluster.address!r})
        def on_one(code): client.run(exec, 'import sys; ' + code, workers=[max(client.nthreads())])
        on_one({change!r})
        """
    )
    try:
        reply = nb.fail("%%nbpar -n 1 --on client\nopen('ran', 'w').close()", "NbparError")
    finally:
        nb.run(f"on_one({undo!r}); client.close()")
    assert re.search(advice, reply.message, re.DOTALL)
    assert not (tmp_path / "ran").exists()


@marks.linux
@pytest.mark.full
def test_data_crosses_once_a_host_and_is_reused_until_it_changes(nb, dask_cluster):
    def sent_by(cell):
        before = nb.eval(SENT)
        return nb.eval(cell), round((nb.eval(SENT) - before) / MIB)

    nb.run("import numpy as np\nnbpar.shutdown()\nnbpar.spawn(abs, workers=4)")
    nb.run("data = np.ones(3 << 20)\nwords = [f'{i:020}' for i in range(100_000)]")
    assert sent_by("%%nbpar -n 4\nint(data.sum())") == ([3 << 20] * 4, 2 * 24)
    assert segments_on(dask_cluster) == [24, 24]
    assert sent_by("nbpar.map(lambda i: int(data[i]), range(8), workers=4)") == ([1] * 8, 0)
    nb.run("data[-1] = 5")
    assert sent_by("%%nbpar -n 4\nint(data[-1])") == ([5] * 4, 2 * 24)
    assert segments_on(dask_cluster) == [24, 24]
    nb.run("del data")
    wait_until(lambda: not segments_on(dask_cluster))

    assert sent_by("%%nbpar -n 4\nlen(words)") == ([100_000] * 4, 4)
    assert sent_by("%%nbpar -n 4\nint(words[-1])") == ([99_999] * 4, 0)
    nb.run("words[50_000] = '0' * 19 + '7'")
    assert sent_by("%%nbpar -n 4\nint(words[50_000]) + int(words[-1])") == ([100_006] * 4, 2)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        ("nbpar.share(np.zeros(4))", "x.held is in shared memory"),
        ("np.memmap('file', mode='w+', shape=8)[2:]", "x.held is a writable memory-mapped file"),
        ("nbpar.get_context().Lock()", "x.held is multiprocessing's Lock"),
        ("nbpar.get_context().Queue()", "x.held is multiprocessing's Queue"),
        ("nbpar.get_context().Value('i')", "is multiprocessing's"),
    ],
)
def test_write_through_is_refused_with_the_reason(nb, make, reason):
    nb.run(f"import types, numpy as np\nx = types.SimpleNamespace(held={make})")
    message = nb.fail("%%nbpar\nx", "TransferError").message
    assert reason in message
    assert "cannot cross hosts" in message
    assert "cannot cross hosts" in nb.fail("nbpar.map(id, [x])", "TransferError").message


def test_what_is_shared_only_to_be_read_crosses_as_a_copy(nb):
    nb.run(
        "import numpy as np\nrows = nbpar.share([{'id': i, 'a': np.full(999, i)} for i in range(99)])"
    )
    nb.run("names = nbpar.share({'a': 1})")
    assert nb.eval("%%nbpar -n 3\nint(rows[rank]['a'].sum()) + names['a']") == [1, 1000, 1999]
    result = nb.fail("nbpar.map(lambda n: nbpar.share(np.zeros(n)), [4])", "TransferError")
    assert "cannot cross hosts" in result.message


@pytest.mark.full
def test_a_host_gets_the_notebooks_changes_and_not_its_secrets(new_kernel):
    kernel = new_kernel(HUB_TOKEN="secret")
    kernel.run("%env DATASET=small")
    cell = (
        f"%%nbpar -n 3\nimport os\n{HOST}, os.getenv('DATASET'), os.getenv('HUB_TOKEN'), hash('a')"
    )
    found = kernel.eval(cell)
    assert [row[:3] for row in found] == [(h, "small", None) for h in ("north", "north", "south")]
    assert len({row[3] for row in found}) == 1


@marks.linux
def test_a_folder_that_a_host_does_not_see_is_refused_before_starting(nb):
    own = "/proc/self/cwd"  # This is a different folder in each process.
    nb.run("nbpar.map(abs, range(3), to='out')")
    call = f"nbpar.map(str, range(3), to='{own}/out', if_changed='restart')"
    assert "the host north and 1 more cannot read" in nb.fail(call, "NbparError").message
    assert nb.eval("list(nbpar.load('out'))") == [0, 1, 2]


@pytest.mark.usefixtures("_forget_lost_hosts")
def test_a_lost_hosts_items_run_elsewhere(nb, dask_cluster, tmp_path):
    nb.start(
        f"""
        def work(i):
            if {HOST} == 'north' and not os.path.exists('lost'):
                print('stuck')
                time.sleep(60)
            while not os.path.exists('lost'): time.sleep(0.02)
            return i * i
        nbpar.map(work, range(40), workers=4)
        """
    )
    nb.listen(lambda reply: reply.stdout.count("stuck") == 2)
    family = lose(dask_cluster, "north")
    (tmp_path / "lost").touch()
    assert nb.listen().result == [i * i for i in range(40)]
    wait_until(lambda: not running(family))


@pytest.mark.full
@pytest.mark.usefixtures("_forget_lost_hosts")
def test_a_map_that_loses_its_only_host_goes_on_when_there_is_another(nb, dask_cluster, tmp_path):
    nb.start(
        """
        def work(i):
            if i == 2 and not os.path.exists('lost'):
                print('stuck')
                time.sleep(60)
            return i
        nbpar.map(work, range(4), workers=1)
        """
    )
    nb.listen(lambda reply: reply.stdout)
    (tmp_path / "lost").touch()
    for worker in dask_cluster.dask_workers().values():
        worker.kill()
    assert nb.listen().result == [0, 1, 2, 3]


@pytest.mark.full
@pytest.mark.usefixtures("_forget_lost_hosts")
def test_a_lost_host_fails_a_rank_cell_and_is_named(nb, dask_cluster):
    nb.run("%%nbpar -n 4 --keep mine\nmine = rank")
    nb.start("%%nbpar\nprint('began', mine); time.sleep(60)")
    nb.listen(lambda reply: reply.stdout.count("began") == 4)
    lose(dask_cluster, "south")
    assert nb.listen().error == "WorkerDied"
    assert "The host south was lost" in nb.reply.message
    assert "is lost" in nb.fail("%%nbpar\nmine", "NbparError").message
    assert nb.eval(f"%%nbpar -n 4\n{HOST}") == ["north", "north", "south", "south"]


@pytest.mark.full
def test_kept_names_say_where_they_are(nb):
    nb.run("nbpar.shutdown()")  # Placement prefers the hosts that earlier tests left connected.
    nb.run("%%nbpar -n 3 --keep mine\nmine = rank")
    assert "kept on a cluster" in nb.fail("%%nbpar --on local\nmine", "UsageError").message
    nb.run("nbpar.configure(on=None);")
    found = nb.eval(f"%%nbpar\nmine, {HOST}")
    nb.run("mine = None")
    assert found == [(0, "north"), (1, "north"), (2, "south")]


@marks.posix
@pytest.mark.full
def test_a_bomb_a_crash_and_an_interrupt_cost_no_dask_worker(nb, dask_cluster):
    def left():
        return [
            p
            for p in dask_cluster.started_by_nbpar()
            if running([p]) and p.name() in ("sleep", "sh")
        ]

    before = dask_cluster.dask_workers()
    bomb = "for i in $(seq 100); do (setsid sleep 20 &); done"
    cell = f"%%nbpar -n 3 --max-procs 20\nif rank == 2: os.system({bomb!r})\ntime.sleep(20)"
    assert "Host: south" in nb.fail(cell, "ForkBombError").message
    wait_until(lambda: not left(), 5)
    assert "Host: north" in nb.fail("%%nbpar -n 1\nos.killpg(0, 9)", "WorkerDied").message
    nb.start("%%nbpar -n 4\nprint(os.getpid()); os.system('sleep 60')")
    pids = re.findall(r"\] (\d+)", nb.listen(lambda reply: reply.stdout.count("\n") == 4).stdout)
    workers = [psutil.Process(int(pid)) for pid in pids]
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    wait_until(lambda: not running(workers) and not left(), 5)
    assert dask_cluster.dask_workers() == before
    assert nb.eval("%%nbpar -n 4\nrank") == [0, 1, 2, 3]


@pytest.mark.full
def test_a_worker_waits_for_a_reader_that_is_away(nb, tmp_path):
    nb.run(
        """
        def work(i):
            if i:
                for _ in range(200): print('x' * 100_000)
                open('printed', 'w').close()
            return i
        results = nbpar.imap(work, range(2))
        while next(results): pass
        """
    )
    with pytest.raises(AssertionError):
        wait_until((tmp_path / "printed").exists, 1)
    assert nb.eval("list(results)") == [1]


@marks.posix
@pytest.mark.full
def test_a_dead_kernel_leaves_nothing_and_no_port_was_added(nb, new_kernel, dask_cluster):
    nb.run("nbpar.shutdown()")
    kernel = new_kernel()
    kernel.run(
        """
        import os, time
        nbpar.spawn(abs, workers=4)
        if not (copy := os.fork()):
            time.sleep(60); os._exit(0)
        """
    )
    copy = psutil.Process(kernel.eval("copy"))
    try:
        kernel.start("%%nbpar -n 4\nos.system('(setsid sleep 60 &)'); print('up'); time.sleep(60)")
        kernel.listen(lambda reply: reply.stdout.count("up") == 4)
        family = dask_cluster.started_by_nbpar()
        assert len(family) >= 8
        assert meters.sockets_of(family, "inet") == []
        kernel.process.kill()
        wait_until(lambda: not running(family), 10)
    finally:
        copy.kill()


@pytest.mark.full
def test_the_view_groups_workers_by_host_and_dask_keeps_them(nb, dask_cluster, tmp_path):
    from distributed import Client

    nb.start(f"%%nbpar -n 3\n{WAIT}")
    with Client(dask_cluster.address, set_as_default=False) as client:
        try:
            nb.listen(
                lambda r: any(
                    all(w["private"] or w.get("heading") for w in v["rows"]) for v in views(r)[-1:]
                )
            )
            view = views(nb.reply)[-1]
            wait_until(lambda: not client.sync(client.scheduler.workers_to_close, target=0))
        finally:
            (tmp_path / "go").touch()
            assert nb.listen().error is None
        wait_until(lambda: len(client.sync(client.scheduler.workers_to_close, target=0)) == 2)
    rows = [(row["name"], row["depth"]) for row in view["rows"]]
    assert rows == [("north", 0), ("rank 0", 1), ("rank 1", 1), ("south", 0), ("rank 2", 1)]
    assert view["status"].startswith("3 ranks on 2 hosts")
    assert view["rows"][0]["item"].startswith("2 workers · memory")


@pytest.mark.full
def test_a_loop_spans_hosts(nb):
    nb.run(f"seen, where = {{}}, lambda: {HOST}\nnbpar.spawn(abs, workers=4);")
    nb.run(
        """
        %%nbpar -n 4 --loop
        for i in range(24):
            time.sleep(0.05)
            last = i * i
            host = where()
            seen[i] = host
        """
    )
    assert nb.eval("last, list(seen), sorted(set(seen.values()))") == (529, [*range(24)], [*HOSTS])


@marks.torch
@pytest.mark.full
def test_ddp_and_tensors_across_hosts(nb):
    nb.run("import torch\nweights = torch.ones(3)")
    cell = """
        %%nbpar -n 3 --ddp --keep total
        total = weights * rank
        torch.distributed.all_reduce(total)
        total.tolist(), *(os.environ[n] for n in ('LOCAL_RANK', 'LOCAL_WORLD_SIZE', 'GROUP_RANK'))
        """
    assert nb.eval(cell) == [([3] * 3, *place) for place in ("020", "120", "011")]
    assert nb.eval("%%nbpar\ntorch.distributed.all_reduce(total); int(total[0])") == [9] * 3
    nb.run("total = None")
    for shared in ("nbpar.share(weights.clone())", "weights.clone().share_memory_()"):
        assert (
            "cannot cross hosts" in nb.fail(f"nbpar.map(id, [{shared}])", "TransferError").message
        )


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.full
def test_the_clients_own_security_applies(tmp_path):
    subject = "-subj /CN=nbpar-test -nodes -days 1 -keyout key.pem -out cert.pem"
    command = f"openssl req -x509 -newkey rsa:2048 {subject}".split()
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    code = """if True:
        import nbpar
        from distributed import Client, LocalCluster, Security
        files = {f"tls_{role}_{part}": f"{part}.pem" for role in ("client", "scheduler", "worker") for part in ("cert", "key")}
        security = Security(tls_ca_file="cert.pem", require_encryption=True, **files)
        with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, security=security) as cluster:
            with Client(cluster.scheduler_address, security=security) as client:
                print(cluster.scheduler_address[:4], nbpar.map(len, [bytes(5 << 20)], on=client))
            print(nbpar.map(abs, [-7], on=cluster))
            nbpar.shutdown()
            try:
                nbpar.map(abs, [-1], on=cluster.scheduler_address)
            except nbpar.NbparError as error:
                print(error)
        """
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert f"tls: [{5 << 20}]\n[7]" in done.stdout, done.stderr
    assert "could not be used" in done.stdout
    assert "nbpar-" not in done.stderr
