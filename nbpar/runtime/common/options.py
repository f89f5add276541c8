"""This module defines the options of a run, and is the one place where they are checked."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from nbpar import system
from nbpar.errors import ForkBombError
from nbpar.watch import budget
from .state import STATE


class OptionError(ValueError):
    """An option has a bad value. The parts of the message are kept, so a magic can name a flag."""

    def __init__(self, name: str, wanted: str, example: str, value: object) -> None:
        super().__init__(f"{name} must be {wanted}, as in {name}={example}; got {value!r}")
        self.name, self.wanted, self.example, self.value = name, wanted, example, value

    def __reduce__(self) -> Any:
        return type(self), (self.name, self.wanted, self.example, self.value), vars(self)


def whole_number(name: str, value: Any, least: int, example: str) -> int:
    """Return the option's value as an int, or raise `OptionError`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise OptionError(name, f"a whole number, {least} or more", example, value)
    return int(value)


def _workers(name: str, value: Any) -> int | None:
    if isinstance(value, numbers.Integral) and value == -1:
        return None  # This is how joblib asks for every CPU, which is what nbpar chooses.
    return whole_number(name, value, 0, "4")


def _seconds(name: str, value: Any, example: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise OptionError(name, "a number of seconds above 0", example, value)
    return float(value)


def _bytes(name: str, value: Any) -> int:
    """Read a size such as "2GB". GB and GiB both mean 2**30, as they usually do for memory."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmgt])(i?b)?", str(value).strip().lower())
    amount = float(match[1]) * 1024 ** ("kmgt".index(match[2]) + 1) if match else value
    # A bare small number was meant as gigabytes or megabytes, and there is no telling which.
    if not isinstance(amount, numbers.Real) or not 1 << 20 <= float(amount) < math.inf:
        raise OptionError(name, "a size with its unit, 1MB or more", '"2GB"', value)
    return int(float(amount))


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise OptionError(name, "True or False", "True", value)
    return value


#: This value of ``on`` means the kernel's machine, even if the default is a cluster.
LOCAL = "local"


def _cluster(name: str, value: Any) -> Any:
    """Check that the value names a cluster, without importing Dask, which may be missing."""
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
    "threads": lambda name, value: whole_number(name, value, 1, "2"),
    "seed": lambda name, value: whole_number(name, value, 0, "42"),
    "timeout": lambda name, value: _seconds(name, value, "60"),
    "idle_timeout": lambda name, value: _seconds(name, value, "600"),
    "max_memory": _bytes,
    "max_procs": lambda name, value: whole_number(name, value, 1, "200"),
    "quiet": switch,
    "on": _cluster,
}
NAMES = _CHECKS.keys()

#: Other tools have these names for `workers`.
WORKERS_ELSEWHERE = "n_jobs nprocs processes max_workers num_workers n_workers"
#: The keywords of other tools and of nbpar's other functions, and what to write in their place.
_OTHER_TOOLS = {
    WORKERS_ELSEWHERE: "Use workers=, as in workers=4.",
    "chunksize chunk_size": "Leave it out: nbpar sizes the chunks as it goes.",
    "verbose progress progress_bar": "Progress shows by itself, and quiet=True hides it.",
    "to if_changed": "Only nbpar.map and nbpar.apply write results to a folder.",
    "errors retries batch_size": "Only nbpar.map, imap and apply have it, since it is about items.",
    "background": "Only nbpar.map, apply and spawn have it.",
    "ordered": "Only nbpar.imap has it, since a list of results is always in order.",
    "ddp": "Only nbpar.spawn has it, since a process group needs every worker at once.",
}


def how_to_pass(name: str, known: Container[str]) -> str:
    """Say how to get a keyword past a call with these ``known`` parameters, to the user's function."""
    if "kwargs" in known:
        return f'pass kwargs={{"{name}": ...}}'
    return f"pass functools.partial(function, {name}=...)"


def if_it_is_the_functions(name: str, known: Container[str]) -> str:
    """Return the advice for a keyword that the user may have meant for their own function."""
    return f"If it is your function's, {how_to_pass(name, known)}."


def unknown_keyword(name: str, known: Iterable[str]) -> TypeError:
    """Return the error for a keyword that is not one of a function's ``known`` parameters."""
    known = set(known) - {name, "iterables"}  # Those cannot be given by name.
    advice = [text for keywords, text in _OTHER_TOOLS.items() if name in keywords.split()]
    advice += [f"Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1, 0.8)]
    advice += [if_it_is_the_functions(name, known)]
    return TypeError(f"This call has no option called {name!r}. {advice[0]}")


@dataclass(frozen=True)
class Options:
    """These are the options that the user can give. None means that nbpar chooses."""

    workers: int | None = None
    threads: int | None = None
    seed: int | None = None
    timeout: float | None = None
    max_memory: int | None = None
    max_procs: int | None = None
    quiet: bool = False
    idle_timeout: float = 300.0
    on: Any = None
    #: These two are for one call only, and so have no default that `configure` could set.
    as_job: bool = False
    profile: bool = False

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _CHECKS}

    def with_(self, **given: Any) -> Options:
        """Return these options with the given ones replaced. A value of None replaces nothing."""
        checked = {n: _CHECKS[n](n, value) for n, value in given.items() if value is not None}
        return dataclasses.replace(self, **checked) if checked else self

    def for_one_call(self, *, background: Any, profile: Any) -> Options:
        if background is False and profile is False:
            return self
        as_job, profile = switch("background", background), switch("profile", profile)
        return dataclasses.replace(self, as_job=as_job, profile=profile)

    def changed(self, **changes: Any) -> Options:
        """Return these options after `configure`, where None restores the built-in default."""
        if unknown := changes.keys() - _CHECKS.keys():
            raise TypeError(f"no option is called {min(unknown)!r}; there are {', '.join(_CHECKS)}")
        restored = {n: getattr(Options(), n) for n, value in changes.items() if value is None}
        return dataclasses.replace(self, **restored).with_(**changes)

    @property
    def worker_count(self) -> int:
        return _cpus() if self.workers is None else self.workers

    @property
    def process_budget(self) -> int:
        """The most processes that the run may have. Inside a worker, the outer run's applies."""
        inherited = budget.in_force()
        return self.max_procs or (inherited.most if inherited else budget.default_max_procs())

    def require_room(self, workers: int) -> None:
        """Raise `ForkBombError` if this many workers on one machine exceed the budget."""
        if workers > (most := self.process_budget):
            raise ForkBombError(
                f"{workers:,} workers are more than the budget of {most} processes, so none was started.\n"
                f"  More than {system.granted_cpus()}, the CPUs granted, rarely helps. If you do need them, "
                "raise --max-procs (max_procs=)."
            )

    @property
    def thread_count(self) -> int:
        """The number of threads that BLAS and torch may use in each worker on this machine."""
        if self.threads:
            return self.threads
        if self.seed is not None:
            return 1  # Sums round differently with each thread count.
        asked = os.environ.get("OMP_NUM_THREADS", "")
        cap = int(asked) if asked.isdecimal() and int(asked) else math.inf
        return int(max(1, min(cap, _cpus() // max(1, self.worker_count))))


def _cpus() -> int:
    """Return the number of CPUs to use. Inside a worker, that is the worker's share."""
    return max(1, system.granted_cpus() // STATE.rank.siblings)


@dataclass
class _Defaults:
    options: Options = Options()


#: This holds the options that `nbpar.configure` has set for later runs.
DEFAULTS = _Defaults()
