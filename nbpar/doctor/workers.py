"""This module checks that workers start, and can do a small job."""

import concurrent.futures
import os
import threading
import time

from nbpar import api, system, units
from nbpar.errors import NbparError
from nbpar.runtime.common.options import LOCAL
from nbpar.runtime.pool import local
from nbpar.sharding import shard
from nbpar.sharing import share
from .findings import Finding, failure, ok, problem, warning

#: A run waits for as long as its workers take to import, which a check cannot afford.
PATIENCE = 30.0
_SLOW = 10.0
_NUMBERS = range(1000)
_WHY_SLOW = "Look for a virus scanner, a Python installed on a network drive, or a busy machine."


def check_start_method() -> Finding:
    try:
        method = local.start_method()
    except NbparError as error:
        return problem(str(error), "Unset NBPAR_START.")
    if method == "template":
        return ok("template: workers share one import of the large libraries")
    text = "spawn: each worker imports its own libraries"
    if system.CAN_FORK:
        return warning(text, "Unset NBPAR_START for workers that start sooner and use less memory.")
    return ok(text)


def _spawn_and_sum() -> list[tuple[int, int]]:
    numbers = share(list(_NUMBERS))

    def add_up(rank: int) -> tuple[int, int]:  # It is nested so that it is sent by value.
        return os.getpid(), sum(shard(numbers))

    return api.spawn(add_up, workers=2, timeout=PATIENCE, quiet=True, on=LOCAL)


def check_round_trip() -> Finding:
    outcome: concurrent.futures.Future[list[tuple[int, int]]] = concurrent.futures.Future()

    def attempt() -> None:
        try:
            outcome.set_result(_spawn_and_sum())
        except BaseException as error:
            outcome.set_exception(error)

    began = time.monotonic()
    threading.Thread(target=attempt, name="nbpar-doctor", daemon=True).start()
    if not concurrent.futures.wait([outcome], PATIENCE).done:
        return problem(
            f"no answer from the workers in {PATIENCE:g} s", f"{_WHY_SLOW} %nbpar stop ends them."
        )
    took = time.monotonic() - began
    remedy = "Fix any problem above, then restart Python. Meanwhile, --workers 0 needs no workers."
    if error := outcome.exception():
        return problem(failure(error), remedy)
    pids, sums = zip(*outcome.result(), strict=True)
    if len({*pids, os.getpid()}) != 3 or sum(sums) != sum(_NUMBERS):
        return problem(f"a wrong answer: {sums} from processes {pids}", remedy)
    text = f"a function and shared data went to 2 workers and back in {units.duration(took)}"
    return ok(text) if took < _SLOW else warning(text, f"That is slow. {_WHY_SLOW}")
