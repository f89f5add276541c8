"""This module notices the kernel's part drawing numbers that a worker's seed was meant to decide."""

import ast
import sys
from collections.abc import Set
from typing import Any

from nbpar.errors import warn
from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import Conflict
from nbpar.notebook.loop.tracking.values import notebook_code
from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.reducers import rng

_SEEDS = syntax.words("manual_seed set_seed seed_everything")


def _seeds(words: Set[str]) -> bool:
    return bool(words & _SEEDS) or words >= {"random", "seed"}


def _seeding_line(plan: Plan) -> int:
    """Return the first of the workers' lines that sets a seed, itself or in a function, or 0."""
    analysis, namespace = plan.analysis, plan.namespace
    codes = ((name, notebook_code(namespace.get(name), namespace)) for name in analysis.used)
    seeders = {name for name, code in codes if code and _seeds(names_in(code).mentioned)}
    for call in syntax.calls(*plan.split.in_workers) if plan.split.in_kernel else ():
        words = {*ast.unparse(call.func).split(".")}
        if _seeds(words) or (seeders and analysis.expand(syntax.reads(call.func)) & seeders):
            return call.lineno
    return 0


class SeedingCheck:
    """This watches the global generators while the kernel's program runs, if iterations seed."""

    def __init__(self, plan: Plan) -> None:
        self._line = _seeding_line(plan)
        self._draws = any(map(plan.programs.ownership.is_drawing, plan.analysis.carried))
        self._states: list[tuple[Any, Any]] = []

    def begin(self) -> None:
        loaded = (name for name in rng.LIBRARIES if self._line and name in sys.modules)
        self._states = [(each, rng.state_of(each)) for each in map(rng.global_generator, loaded)]

    def check(self) -> None:
        states, self._states = self._states, []
        if all(rng.state_of(generator) == state for generator, state in states):
            return
        line, self._line = self._line, 0
        problem = "draws random numbers in the notebook, where the seed from"
        if self._draws:  # A figure cannot be undone, and the numbers are likely to be its jitter.
            warn(f"The loop {problem} line {line} does not reach. They are not the plain cell's.")
            return
        for generator, state in states:
            rng.set_state(generator, state)
        remedy = "Make the object that gets the random numbers anew in each iteration."
        raise Conflict(f"the loop {problem} this line does not reach", remedy, line)
