"""The options of a run: their defaults, and the one place where they are checked."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbpar import system
from nbpar.errors import ForkBombError
from nbpar.watch import budget

from . import current_rank

if TYPE_CHECKING:
    from nbpar.runtime.pool.backend import Backend
    from nbpar.runtime.run.kept import Team


class OptionError(ValueError):
    """Carries its parts, so that the magic can show a flag where the functions show a keyword."""

    def __init__(self, name: str, wanted: str, example: str, value: object) -> None:
        super().__init__(f"{name} must be {wanted}, as in {name}={example}; got {value!r}")
        self.name, self.wanted, self.example, self.value = name, wanted, example, value


def whole(name: str, value: Any, least: int, example: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise OptionError(name, f"a whole number, {least} or more", example, value)
    return int(value)


def _workers(name: str, value: Any) -> int:
    if isinstance(value, int) and value == -1:  # joblib's way to ask for every CPU
        raise OptionError(name, "left out to use every CPU, or else a count", "4", value)
    return whole(name, value, 0, "4")


def _seconds(name: str, value: Any, example: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise OptionError(name, "a number of seconds above 0", example, value)
    return float(value)


def _bytes(name: str, value: Any) -> int:
    """As people write it. GB and GiB both mean 2**30, as they do for memory everywhere else."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmgt])(i?b)?", str(value).strip().lower())
    amount = float(match[1]) * 1024 ** ("kmgt".index(match[2]) + 1) if match else value
    # A bare small number was meant as gigabytes or megabytes, and there is no telling which.
    if not isinstance(amount, numbers.Real) or not 1 << 20 <= float(amount) < math.inf:
        raise OptionError(name, "a size with its unit, 1MB or more", '"2GB"', value)
    return int(float(amount))


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise OptionError(name, "True or False", "True", value)
    return value


#: As ``on``: this machine, whatever the default is.
LOCAL = "local"


def _cluster(name: str, value: Any) -> Any:
    """Told without importing Dask, which may be missing."""
    if isinstance(value, str):
        known = value == LOCAL or re.fullmatch(r"\w+://\S+|\S+:\d+", value) is not None
    else:
        is_client = any(
            kind.__module__ == "distributed.client" and kind.__name__ == "Client"
            for kind in type(value).__mro__
        )
        known = is_client or hasattr(type(value), "get_client")
    if not known:
        wanted = f'a Dask client, a scheduler\'s address or "{LOCAL}"'
        raise OptionError(name, wanted, "client", value)
    return value


_CHECKS: dict[str, Any] = {
    "workers": _workers,
    "threads": lambda name, value: whole(name, value, 1, "2"),
    "seed": lambda name, value: whole(name, value, 0, "42"),
    "timeout": lambda name, value: _seconds(name, value, "60"),
    "idle_timeout": lambda name, value: _seconds(name, value, "600"),
    "max_memory": _bytes,
    "max_procs": lambda name, value: whole(name, value, 1, "200"),
    "quiet": _switch,
    "on": _cluster,
}
NAMES = _CHECKS.keys()

#: Other tools' keywords, and what to do here.
_HABITS = {
    "n_jobs nprocs processes max_workers num_workers n_workers": "Use workers=, as in workers=4.",
    "chunksize chunk_size batch_size": "Leave it out: nbpar sizes the chunks as it goes.",
    "verbose progress progress_bar": "Progress shows by itself, and quiet=True hides it.",
}


def unknown_keyword(name: str, known: Iterable[str]) -> TypeError:
    advice = [text for habits, text in _HABITS.items() if name in habits.split()]
    advice += [f"Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1, 0.8)]
    advice += [f"If it is your function's, pass functools.partial(function, {name}=...)."]
    return TypeError(f"This call has no option called {name!r}. {advice[0]}")


@dataclass(frozen=True)
class Options:
    workers: int | None = None
    threads: int | None = None
    seed: int | None = None
    timeout: float | None = None
    max_memory: int | None = None
    max_procs: int | None = None
    quiet: bool = False
    idle_timeout: float = 300.0
    on: Any = None
    #: Not an option of the user's: what `--ddp` and `--keep` ask of the workers.
    team: Team | None = None
    #: Nor is this: what ``on`` names. Pools, executors and processes never have one.
    site: Backend | None = None

    def public(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _CHECKS}

    def with_(self, **given: Any) -> Options:
        """These options with those that are given; None gives nothing."""
        checked = {n: _CHECKS[n](n, value) for n, value in given.items() if value is not None}
        return dataclasses.replace(self, **checked) if checked else self

    def changed(self, **changes: Any) -> Options:
        """These options after `configure`, where None restores the built-in default."""
        if unknown := changes.keys() - _CHECKS.keys():
            raise TypeError(f"no option is called {min(unknown)!r}; there are {', '.join(_CHECKS)}")
        restored = {n: getattr(Options(), n) for n, value in changes.items() if value is None}
        return dataclasses.replace(self, **restored).with_(**changes)

    @property
    def worker_count(self) -> int:
        return _cpus() if self.workers is None else self.workers

    @property
    def process_budget(self) -> int:
        """Inside a worker, the enclosing run's."""
        inherited = budget.current()
        return self.max_procs or (inherited.most if inherited else budget.default_max_procs())

    def require_room(self, workers: int) -> None:
        """On a cluster, each host checks its own share."""
        if not self.site and workers > (most := self.process_budget):
            raise ForkBombError(
                f"{workers:,} workers are more than the budget of {most} processes, so none was started.\n"
                f"  More than {system.granted_cpus()}, the CPUs granted, rarely helps. If you do need them, "
                "raise --max-procs (max_procs=)."
            )

    @property
    def thread_count(self) -> int:
        """Threads for each worker's BLAS and torch."""
        if self.threads:
            return self.threads
        if self.seed is not None:
            return 1  # Sums round differently with each thread count.
        if self.site:
            return 1  # Each host works out its own.
        asked = os.environ.get("OMP_NUM_THREADS", "")
        cap = int(asked) if asked.isdecimal() and int(asked) else math.inf
        return int(max(1, min(cap, _cpus() // max(1, self.worker_count))))


def _cpus() -> int:
    """Inside a worker, only its share."""
    return max(1, system.granted_cpus() // current_rank.current().siblings)
