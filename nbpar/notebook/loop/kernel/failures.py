"""This module lists the iterations that `--errors collect` has passed over."""

import traceback
import types
from collections.abc import Callable

from nbpar import units
from nbpar.errors import warn
from nbpar.notebook.loop.errors import describe_failure

_MOST_LISTED = 20


class Failures:
    """This has a line of text for each failed iteration."""

    def __init__(
        self, keep: Callable[[int, bool], None] | None = None, *, is_comprehension: bool
    ) -> None:
        """``keep`` gets each one's index, and whether it took its worker down."""
        self._keep, self._is_comprehension = keep, is_comprehension
        self.lines: list[str] = []

    def add(self, index: int, item: str, description: str, is_fatal: bool = False) -> None:
        if self._keep:
            self._keep(index, is_fatal)
        self.lines.append(f"{item}: {description}")

    def add_partial(
        self, index: int, item: str, error: BaseException, program: types.CodeType
    ) -> None:
        """Add an iteration that failed in the notebook, where nothing is taken back."""
        steps = traceback.walk_tb(error.__traceback__)
        line = next((line for frame, line in steps if frame.f_code is program), 0)
        self.add(index, item, f"{describe_failure(error, line)} (the lines before it took effect)")

    def warn(self) -> None:
        if count := len(self.lines):
            rest = [f"and {count - _MOST_LISTED:,} more"] * (count > _MOST_LISTED)
            head = f"{units.count(count, 'iteration')} failed and {'were' if count > 1 else 'was'}"
            shorter = ", so the result is shorter than its input" * self._is_comprehension
            warn("\n  ".join([f"{head} left out{shorter}:", *self.lines[:_MOST_LISTED], *rest]))
