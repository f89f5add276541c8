"""This module implements joblib's backend interface."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import joblib
from joblib.parallel import FallbackToBackend, ParallelBackendBase, SequentialBackend

from nbpar.runtime.common.options import DEFAULTS, NAMES, Options
from nbpar.runtime.common.user_frames import hidden_frames
from .runner import InitializingRunner, TaskRunner

if TYPE_CHECKING:
    from .calls import ListCall

#: These options of nbpar's can be given beside ``backend="nbpar"``.
_OPTIONS = NAMES - {"workers", "threads", "idle_timeout"}
#: So can these keywords of loky's. nbpar uses the first two, and has no need of the third.
_LOKY_KEYWORDS = {"initializer", "initargs", "idle_worker_timeout"}


class _Job(NamedTuple):
    """This stands for a submitted batch."""

    wait: Callable[[], list[Any]]

    def get(self, timeout: float | None = None) -> list[Any]:
        """Return the results. The run itself applies the time-out, to each task."""
        with hidden_frames():
            return self.wait()


class NbparBackend(ParallelBackendBase):  # type: ignore[misc]
    """This runs joblib's tasks on nbpar's workers."""

    # Without this callback, joblib waits in `_Job.get`, where the cell can draw its widget.
    supports_retrieve_callback = False
    supports_return_generator = supports_timeout = supports_inner_max_num_threads = True

    def __init__(
        self,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(nesting_level, inner_max_num_threads)
        with hidden_frames():
            if unknown := keywords.keys() - (known := _OPTIONS | _LOKY_KEYWORDS):
                raise TypeError(
                    f"The nbpar backend has no option called {min(unknown)!r}. Beside joblib's "
                    f"own, such as n_jobs, it has {', '.join(sorted(known))}."
                )
            self._keywords = keywords
            self._options()  # A bad value is reported where it was written.
        self.parallel: Any = None
        self._call: ListCall | None = None

    def _options(self) -> Options:
        given = {name: self._keywords[name] for name in self._keywords.keys() & _OPTIONS}
        return DEFAULTS.options.with_(threads=self.inner_max_num_threads, **given)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Return the number of workers. -1 means as many as `nbpar.map` would use."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning. Use -1 for every CPU.")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        from nbpar import cluster

        options, _ = cluster.choose_backend(self._options())
        most = options.worker_count
        if options.workers is None:
            most = min(most, joblib.cpu_count())  # This obeys LOKY_MAX_CPU_COUNT.
        return max(1, most + 1 + n_jobs)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **keywords: Any) -> int:
        with hidden_frames():
            count = self.effective_n_jobs(n_jobs)
        if count == 1:  # joblib then warns of the options that need workers, such as a time-out.
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        if parallel is not self.parallel:
            # All the `Parallel` objects in a `parallel_config` block are given one backend, and
            # their calls may overlap. So each goes on with a copy of its own.
            own = copy.copy(self)
            own.parallel, own._keywords, own._call = parallel, self._keywords | keywords, None
            raise FallbackToBackend(own)
        return count

    def start_call(self) -> None:
        from .calls import GeneratorCall, ListCall

        parallel = self.parallel
        with hidden_frames():
            options = self._options().with_(timeout=parallel.timeout)
            count = self.effective_n_jobs(parallel.n_jobs)
        # With n_jobs=-1 the number is left open, so the run can use fewer if memory runs short.
        if parallel.n_jobs > 0 or count != options.worker_count:
            options = options.with_(workers=count)
        runner: Any = TaskRunner(*self.get_nested_backend())
        if initializer := self._keywords.get("initializer"):
            initargs = tuple(self._keywords.get("initargs", ()))
            runner = InitializingRunner(initializer, initargs, run_task=runner)
        kind = ListCall if parallel.return_as == "list" else GeneratorCall
        self._call = kind(parallel, runner, options)

    def compute_batch_size(self) -> int:
        return self._call.next_batch_size() if self._call else 1

    def submit(self, func: Any, callback: Any = None) -> _Job:
        assert self._call
        with hidden_frames():
            batch = self._call.submit(func, callback)
        return _Job(functools.partial(self._call.results, batch))

    apply_async = submit  # This is its name before joblib 1.5.

    def retrieval_context(self) -> contextlib.AbstractContextManager[None]:
        assert self._call
        with hidden_frames():
            self._call.begin_retrieval()
        return contextlib.nullcontext()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.stop_call()

    def stop_call(self) -> None:
        if call := self._call:
            call.stop()
            self._call = None
