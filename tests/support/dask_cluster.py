"""This module runs a `LocalCluster` whose two Dask workers count as two hosts."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from support.kernel import running, wait_until

HOSTS = ("north", "south")
SLOTS = 2
_UNPROFILED = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}
_NAMING = f"import os\ndef dask_setup(worker): os.environ['NBPAR_HOST'] = {HOSTS}[worker.name]"
_TESTS = str(Path(__file__).parents[1])
_SERVE = f"import sys; sys.path.append({_TESTS!r}); import {__name__}; {__name__}.main()"


class DaskCluster:
    """This is the cluster, which `main` serves from a process of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.process = subprocess.Popen(
            [sys.executable, "-c", _SERVE],
            cwd=folder,
            env={**os.environ, **_UNPROFILED, "DASK_TEMPORARY_DIRECTORY": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.address = json.loads(self.process.stdout.readline())

    def dask_workers(self):
        """Return the Dask workers by host, once both are up. A nanny replaces a killed one."""
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        pids = json.loads(self.process.stdout.readline())
        return {host: psutil.Process(pid) for host, pid in pids.items()}

    def started_by_nbpar(self):
        workers = self.dask_workers().values()
        return running(child for worker in workers for child in worker.children(recursive=True))

    def close(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        try:
            self.process.communicate(timeout=30)
            wait_until(lambda: not running(family), 10)
        finally:
            self.process.kill()
            for process in running(family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def main():
    from distributed import Client, LocalCluster

    def who():
        found = client.run(lambda: (os.environ["NBPAR_HOST"], os.getpid()), on_error="ignore")
        return dict(found.values()) if len(found) == len(HOSTS) else None

    with (
        LocalCluster(
            n_workers=len(HOSTS),
            threads_per_worker=SLOTS,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Its health check takes 8787.
            preload=[_NAMING],
        ) as cluster,
        Client(cluster) as client,
    ):
        print(json.dumps(cluster.scheduler_address), flush=True)
        for _ in sys.stdin:
            print(json.dumps(wait_until(who, 60)), flush=True)
