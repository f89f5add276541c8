"""This script runs two hosts on a private network, and kills one in the middle of a run.

It needs Linux with user namespaces, `unshare` and `ip`. Everything happens in namespaces
that this script makes, and that end with it. Each host has its own network, processes, name and
shared memory. The scheduler and a real kernel are on the bridge between them.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.kernel import Kernel, wait_until

NETWORK = "192.0.2"  # This is reserved for examples, and nothing leaves the namespace anyway.
SCHEDULER = f"tcp://{NETWORK}.1:8786"
ISOLATED = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
DASK = [sys.executable, "-m", "distributed.cli.dask_{}", "--no-dashboard"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
MIB = 1 << 20


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def dask(role, *arguments):
    return [*(part.format(role) for part in DASK), *arguments]


class Host:
    def __init__(self, name, number, folder):
        self.name, self.address, self.cable = name, f"{NETWORK}.{number}", f"cable{number}"
        boot = (
            f"echo up; read cable; hostname {name}; ip link set lo up; ip link set eth0 up; "
            f"ip addr add {self.address}/24 dev eth0; mount -t tmpfs -o size=64m tmpfs /dev/shm; "
            f'mount -t tmpfs tmpfs {folder}/private; exec "$@"'
        )
        worker = dask("worker", SCHEDULER, "--host", self.address, "--nthreads", "2", "--no-nanny")
        self.process = subprocess.Popen(
            [*ISOLATED, "--ipc", "--uts", "sh", "-ec", boot, "sh", *worker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.process.stdout.readline()
        ip(
            f"link add {self.cable} type veth peer name eth0 netns {self.process.pid}",
            f"link set {self.cable} master bridge0 up",
        )
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def received(self):
        """Return how many bytes the host has received over its link."""
        lines = Path("/proc/net/dev").read_text().splitlines()
        return next(int(x.split()[9]) for x in lines if x.split()[0] == f"{self.cable}:")

    def kill(self):
        """Cut the link and then kill the host, so that no peer sees its sockets close."""
        ip(f"link set {self.cable} down")
        self.process.send_signal(signal.SIGKILL)
        self.process.communicate()


def check(what, found, expected):
    print(f"{'ok  ' if found == expected else 'FAIL'} {what}", flush=True)
    assert found == expected, f"{found!r} is not {expected!r}"


def data_crosses_once(nb, hosts):
    nb.run("import numpy as np\ndata = np.ones(12 << 20)")
    for run, expected in (("first", 96), ("second", 0)):
        before = [host.received() for host in hosts]
        assert nb.eval("%%nbpar\nint(data.sum())") == [12 << 20] * 4
        crossed = [(host.received() - b) / MIB for host, b in zip(hosts, before, strict=True)]
        near = [expected <= size < expected + 8 for size in crossed]
        check(
            f"96 MiB for 4 workers, {run} run: {crossed[0]:.1f} and {crossed[1]:.1f} MiB crossed",
            near,
            [True] * 2,
        )
    cell = (
        "%%nbpar\n[x.split()[4] for x in open('/proc/self/maps') if 'memfd' in x and ' rw-p' in x]"
    )
    a, b, c, d = nb.eval(cell + " * bool(data[0])")
    check(
        "each host's workers map one copy, of their host's own",
        (a == b, c == d, a != c),
        (True,) * 3,
    )


def ranks_and_loops_span_hosts(nb):
    found = nb.eval("%%nbpar\nsocket.gethostname()")
    check("ranks are on both hosts", found, ["east", "east", "west", "west"])
    nb.run("where = {}")
    nb.run(
        """
        %%nbpar --loop
        for i in range(24):
            time.sleep(0.1)
            square = i * i
            where[i] = socket.gethostname()
        """
    )
    found = nb.eval("square, list(where), sorted(set(where.values()))")
    check("a loop is split over both", found, (529, [*range(24)], ["east", "west"]))


def ddp_spans_hosts(nb, hosts):
    cell = """
        %%nbpar --ddp
        import psutil, torch
        total = torch.tensor([rank + 1])
        torch.distributed.all_reduce(total)
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == 'LISTEN'}
        int(total), os.environ['MASTER_ADDR'], *listening
        """
    expected = [(10, hosts[0].address, host.address) for host in hosts for _ in range(2)]
    check("DDP reduces across hosts, listening only on Dask's addresses", nb.eval(cell), expected)


def a_private_folder_is_refused(nb):
    message = nb.fail("nbpar.map(abs, [1], to='private/out')", "NbparError").message
    check(
        "to= is refused where the hosts do not see it", "the host east and 1 more" in message, True
    )


def kill_during(nb, host, call):
    """Kill the host once it has finished some items and is in the middle of others."""
    nb.start(
        f"""
        def work(i):
            print('began', i, 'on', socket.gethostname())
            time.sleep(0.1)
            return i * i, socket.gethostname()
        results = {call}
        """
    )
    nb.listen(lambda reply: reply.stdout.count(f"on {host.name}") >= 10)
    host.kill()
    assert nb.listen().error is None, nb.reply.traceback
    squares, names = zip(*nb.eval("list(results)"), strict=True)
    what = f"{call}: {host.name} was killed after {names.count(host.name)} items, and no result is lost"
    check(what, (squares, host.name in names), (tuple(i * i for i in range(80)), True))


def main(folder):
    os.chdir(folder)
    os.mkdir("private")
    # A silent host is given up after Dask's time-out for TCP, which is 30 s by default.
    os.environ.update(DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP="11s", DASK_TEMPORARY_DIRECTORY=folder)
    ip("link set lo up", "link add bridge0 type bridge", "link set bridge0 up")
    ip(f"addr add {NETWORK}.1/24 dev bridge0")
    subprocess.Popen(
        dask("scheduler", "--host", SCHEDULER, "--dashboard-address", "127.0.0.1:0"), **QUIET
    )
    hosts = [Host("east", 2, folder), Host("west", 3, folder)]
    nb = Kernel(Path(folder))

    def await_hosts(count):
        wait_until(lambda: nb.eval("len(client.nthreads())") == count, 90)

    nb.run(
        f"""
        import importlib.util, os, socket, time
        from distributed import Client
        client = Client({SCHEDULER!r}, timeout=60)
        nbpar.configure(on=client);
        """
    )
    await_hosts(2)
    ranks_and_loops_span_hosts(nb)
    data_crosses_once(nb, hosts)
    a_private_folder_is_refused(nb)
    if nb.eval("bool(importlib.util.find_spec('torch'))"):
        ddp_spans_hosts(nb, hosts)
    else:
        print("skip DDP: torch is not installed")

    kill_during(nb, hosts[1], "nbpar.map(work, range(80))")
    await_hosts(1)
    hosts[1] = Host("south", 4, folder)
    await_hosts(2)
    nb.run("nbpar.spawn(abs)")
    kill_during(nb, hosts[0], "nbpar.map(work, range(80), to='results')")

    await_hosts(1)
    nb.start("%%nbpar\nprint('began'); time.sleep(60)")
    nb.listen(lambda reply: reply.stdout.count("began") == 2)
    hosts[1].kill()
    named = nb.listen().error, "The host south was lost" in nb.reply.message
    check("a rank cell fails and names its lost host", named, ("WorkerDied", True))
    nb.close()


if __name__ == "__main__":
    if os.getpid() == 1 and sys.argv[1:]:
        main(sys.argv[1])  # Its end ends every other process in the namespace.
    else:
        with tempfile.TemporaryDirectory() as scratch:
            command = [*ISOLATED, "--map-root-user", sys.executable, __file__, scratch]
            sys.exit(subprocess.run(command, timeout=600).returncode)
