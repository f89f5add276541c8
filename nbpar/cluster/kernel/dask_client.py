"""This is all that the kernel asks of Dask: to list its workers, and to reach and hold them."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import dask.config
import dask.utils
from distributed import Client
from distributed.comm import connect

from nbpar.cluster import dask_worker
from nbpar.cluster.host_protocol import HostIdentity
from nbpar.errors import NbparError

_RELAY = "nbpar_relay"
_OUR_PYTHON = ".".join(map(str, sys.version_info[:2]))
#: These are sent as text, because another Python could crash on this one's compiled code.
_PYTHON = "'%d.%d' % __import__('sys').version_info[:2]"
_PROBE = f"""
import socket, sys
try:
    import nbpar
    version, problem = getattr(nbpar, "__version__", None), ""
except Exception as error:
    version, problem = None, "%s: %s" % (type(error).__name__, error)
found = socket.gethostname(), sys.executable, {_PYTHON}, version, problem
"""
_RUN_PROBE = f"(lambda scope: exec({_PROBE!r}, scope) or scope['found'])(dict())"


def cluster_timeout() -> float:
    """Return the seconds to wait for the cluster, which are Dask's own for a connection."""
    return float(dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))


class DaskClient:
    """This wraps the user's Dask client, or one that it makes from an address or a cluster."""

    def __init__(self, on: Any) -> None:
        self._owned = not isinstance(on, Client)
        self.name: str = on if isinstance(on, str) else "the client's address"
        with self._explaining_errors():
            self._client: Any = _new_client(on) if self._owned else on
        if self._client.asynchronous:
            raise NbparError("nbpar needs a Dask client that was made without asynchronous=True.")
        self._require_open()
        self.name = str(self._client.scheduler.address)
        self._known: dict[str, HostIdentity] = {}
        self._holds: dict[str, Any] = {}

    @property
    def closed(self) -> bool:
        return self._client.status in ("closing", "closed") or self._client.scheduler is None

    def close(self) -> None:
        self.hold(())
        if self._owned:
            with contextlib.suppress(Exception):
                self._client.close(timeout=2)

    def _require_open(self) -> None:
        if self.closed:
            raise NbparError(
                "The Dask client is closed, or has lost its scheduler.\n"
                "  Make a new one. If it was the default, run `%nbpar config --on client` again too."
            )

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except NbparError:
            raise
        except Exception as error:
            raise NbparError(
                f"The Dask scheduler at {self.name} could not be used: {type(error).__name__}: {error}\n"
                "  Check that the cluster is running, and the client's address and security."
            ) from None

    def list_hosts(self, *, strict: bool = True) -> dict[HostIdentity, dict[str, int]]:
        """Return each host's Dask workers with their threads. An unfit one raises if ``strict``."""
        self._require_open()
        with self._explaining_errors():
            threads: dict[str, int] = self._client.nthreads()
            known = {address: host for address, host in self._known.items() if address in threads}
            if new := sorted(threads.keys() - known.keys()):
                known |= self._admit(new, strict=strict)
        self._known = known
        hosts: dict[HostIdentity, dict[str, int]] = {}
        for address, identity in sorted(known.items(), key=lambda pair: pair[::-1]):
            hosts.setdefault(identity, {})[address] = threads[address]
        return hosts

    def _on_each(self, addresses: list[str], *call: Any) -> dict[str, Any]:
        """Run a call on Dask workers. Leave out unreachable ones, which Dask will soon drop."""
        answers = self._client.run(*call, workers=addresses, on_error="return") if addresses else {}
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return {address: a for address, a in answers.items() if not isinstance(a, Exception)}

    def _admit(self, addresses: list[str], *, strict: bool) -> dict[str, HostIdentity]:
        """Check the versions on new Dask workers, and make the fit ones accept links."""
        found = self._on_each(addresses, eval, _RUN_PROBE)
        faults = {address: fault for address in found if (fault := _fault(*found[address]))}
        if faults and strict:
            address, (what, remedy) = min(faults.items())
            others = f" So do {len(faults) - 1} more." * (len(faults) > 1)
            raise NbparError(
                f"The Dask worker at {address}, on {found[address][0]}, {what}.{others}\n"
                f"  Nothing was run. {remedy}"
            )
        fit = [address for address in found if address not in faults]
        if fit and not self._client.direct_to_workers:
            if (theirs := self._client.run_on_scheduler(eval, _PYTHON)) != _OUR_PYTHON:
                raise NbparError(
                    f"The Dask scheduler has Python {theirs}, and the notebook {_OUR_PYTHON}.\n"
                    f"  Nothing was run. Start the cluster with Python {_OUR_PYTHON}."
                )
            self._client.run_on_scheduler(_relay_installer(), _RELAY, dask_worker.OPERATION)
        return self._on_each(fit, dask_worker.accept_links)

    def lacking(self, addresses: list[str], path: str, content: bytes) -> list[str]:
        """Return the addresses of the Dask workers that do not see this file."""
        with self._explaining_errors():
            seen = self._on_each(addresses, dask_worker.has_file, path, content)
        return [address for address, sees in seen.items() if not sees]

    async def open_comm(self, address: str) -> Any:
        """Open a comm to a Dask worker by the client's own route: the scheduler, or directly."""
        client = self._client
        if client.direct_to_workers:
            peer, request = address, {"op": dask_worker.OPERATION}
        else:
            peer, request = self.name, {"op": _RELAY, "address": address}
        comm = await connect(peer, **client.connection_args)
        try:
            await comm.write(request)
            if (reply := await comm.read()).get("status") != "OK":
                raise OSError(reply.get("exception_text"))
        except BaseException:
            comm.abort()
            raise
        return comm

    def hold(self, addresses: Iterable[str]) -> None:
        """Tell Dask that these workers are in use, and no others."""
        holds, self._holds = self._holds, {}
        for address in () if self.closed else addresses:
            if address not in holds:
                key = f"{dask_worker.HOLD_PREFIX}{os.urandom(8).hex()}"
                holds[address] = self._client.submit(
                    dask_worker.hold, key, key=key, workers=[address], priority=1 << 20
                )
            self._holds[address] = holds.pop(address)


def _new_client(on: Any) -> Any:
    """Make a client. Close one that fails to connect, or its finalizer would hang Python's exit."""
    client = Client.__new__(Client)
    try:
        client.__init__(on, set_as_default=False)
    except BaseException:
        with contextlib.suppress(Exception):
            client.close(timeout=2)
        raise
    return client


def _fault(
    host: str, executable: str, python: str, version: str | None, problem: str
) -> tuple[str, str] | None:
    """Return what is wrong with a Dask worker's installation, if anything, and the remedy."""
    ours = sys.modules["nbpar"].__version__
    # The remedy does not install by name, because PyPI's nbpar is another project.
    install = (
        f"Install nbpar {ours} there, from the folder or git URL that the notebook's came from:\n"
        f"  {executable} -m pip install FOLDER_OR_URL"
    )
    if python != _OUR_PYTHON:
        why = "Compiled code cannot pass between them"
        remedy = f"{why}: start the cluster with Python {_OUR_PYTHON}."
        return f"has Python {python}, and the notebook {_OUR_PYTHON}", remedy
    if version is None:
        return f"lacks nbpar ({problem or 'another module has its name'})", install
    if version != ours:
        return f"has nbpar {version}, and the notebook {ours}", install
    return None


def _relay_installer() -> Any:
    """Return the relay's installer, which is sent by value so that the scheduler needs no nbpar."""

    def install(name: str, operation: str, dask_scheduler: Any) -> None:
        import asyncio

        from distributed.comm import connect
        from distributed.core import Status

        async def copy(source: Any, target: Any) -> None:
            source.allow_offload = False
            try:
                while True:
                    await target.write(await source.read())
            except OSError:
                return
            finally:
                source.abort()
                target.abort()

        async def relay(comm: Any, address: str) -> Any:
            if address not in dask_scheduler.workers:
                return {"status": "error", "exception_text": "it has left the cluster"}
            try:
                worker = await connect(address, deserialize=False, **dask_scheduler.connection_args)
                await worker.write({"op": operation})
            except OSError as error:
                return {"status": "error", "exception_text": str(error)}
            await asyncio.gather(copy(comm, worker), copy(worker, comm))
            return Status.dont_reply

        dask_scheduler.handlers[name] = relay

    return install
