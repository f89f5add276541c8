"""A plan joins the analysis of a loop's names to the programs that follow from it.

If slow calls would stay in the kernel because of carried state, the plan gives the workers copies
of as little of that state as frees the most calls.
"""

import ast
import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nbpar.notebook.loop.analysis import inlinable, syntax
from nbpar.notebook.loop.analysis.carried_state import NameAnalysis
from nbpar.notebook.loop.analysis.catch_up import CatchUp
from nbpar.notebook.loop.analysis.copyable import Copyable, fitted_by_body
from nbpar.notebook.loop.analysis.inlinable import Inlinable
from nbpar.notebook.loop.analysis.outline import Outline
from nbpar.notebook.loop.analysis.symbols import Choices
from nbpar.notebook.loop.messages import Copies
from nbpar.notebook.source import Source
from nbpar.transfer import gc_pause
from .programs import Programs, function_code, programs_for


@dataclass(frozen=True)
class Observations:
    """This is what earlier tries to split a loop have shown."""

    #: The workers changed the objects of these names, and must not have copies of these.
    changed: frozenset[str] = frozenset()
    not_copied: frozenset[str] = frozenset()
    drawing: frozenset[int] = frozenset()
    #: This is set if the copies can only be predicted by repeating an iteration.
    must_repeat: bool = False
    #: The calls of these functions, named as the loop writes them, are replaced by their lines.
    inlined: frozenset[str] = frozenset()
    #: These among them are functions of modules.
    from_modules: frozenset[str] = frozenset()
    #: For these, that was tried and has failed.
    not_inlined: frozenset[str] = frozenset()


class _Split(NamedTuple):
    analysis: NameAnalysis
    programs: Programs

    @property
    def serial_calls(self) -> int:
        return len(self.programs.split.serial_calls)


class Plan:
    """This is how one run of a loop is split. The user is not told of the ``hidden`` names."""

    @gc_pause.paused
    def __init__(
        self,
        source: Source,
        outline: Outline,
        namespace: dict[str, Any],
        private: frozenset[str] = frozenset(),
        hidden: frozenset[str] = frozenset(),
        observed: Observations | None = None,
    ) -> None:
        self.source, self.outline, self.loop = source, outline, outline.loop
        self.namespace, self.hidden = namespace, hidden
        self.observed = observed = observed or Observations()
        # Among the lines of a module's function, the names show which ones draw.
        drawing = observed.drawing - self.lines_calling(observed.from_modules)
        self._choices = Choices(private, changed=observed.changed, drawing=drawing)
        self._plain = chosen = self._split(self._choices, None)
        copies = None
        required = set(observed.changed)
        if not observed.must_repeat:
            required |= fitted_by_body(chosen.analysis)
        if required or chosen.serial_calls:
            self._copyable = Copyable(chosen.analysis)
            chosen = self._with_fewest_copies(required)
            copies = self._copies_for(chosen.programs)
        self.analysis, self.programs = chosen
        self.split, self.program = self.programs.split, self.programs.worker._replace(copies=copies)

    def _split(self, choices: Choices, like: NameAnalysis | None) -> _Split:
        def split(like: NameAnalysis | None, *, optimistic: bool) -> _Split:
            analysis = NameAnalysis(outline, namespace, choices, optimistic=optimistic, like=like)
            return _Split(analysis, programs_for(self.source, outline, analysis.symbols()))

        outline, namespace = self.outline, self.namespace
        found = split(like, optimistic=False)
        if found.serial_calls and found.analysis.maybe_carried:
            # A `loss` that is set in an inner loop and read after it is seldom carried.
            other = split(found.analysis, optimistic=True)
            return other if other.serial_calls < found.serial_calls else found
        return found

    def _with_fewest_copies(self, required: set[str]) -> _Split:
        plain, copyable = self._plain, self._copyable
        wanted = required | (plain.analysis.carried.keys() if plain.serial_calls else set())
        wanted &= plain.analysis.used - self.observed.not_copied - self._choices.private
        self._asked = frozenset(filter(copyable.can_ask, wanted - required))
        best, names = self._with_copies({*filter(copyable.can_travel, wanted), *self._asked})
        for name in sorted(names - required):
            other, fewer = self._with_copies(names - {name})
            if other.serial_calls <= best.serial_calls and fewer >= names & required:
                best, names = other, fewer
        return best

    def _with_copies(self, names: set[str]) -> tuple[_Split, set[str]]:
        """Split the loop with copies of those of the names that allow it, and return those too."""
        while names:
            asked = self._asked & names
            copied = frozenset(names - asked)
            choices = replace(self._choices, copied=copied, asked=asked)
            found = self._split(choices, self._plain.analysis)
            catch_up = CatchUp(self.loop, found.programs.symbols)
            in_kernel = found.programs.split.in_kernel
            wrong = {w.name for w in syntax.writes(*in_kernel)} & copied
            wrong |= found.analysis.entangled
            wrong |= syntax.binds(*found.programs.kernel_body) & copied
            unsure = {n for n in copied if not self._copyable.is_predictable(n, catch_up)}
            unsure |= {n for n in asked if not self._copyable.is_asked(n, catch_up)}
            if not (unsure or wrong):
                return found, names
            names = names - (unsure or wrong)
        return self._plain, names

    def _copies_for(self, programs: Programs) -> Copies | None:
        symbols, loop, copyable = programs.symbols, self.loop, self._copyable
        if not (copied := symbols.choices.copied) and not symbols.choices.asked:
            return None
        catch_up = CatchUp(loop, symbols)
        fitted = (
            set() if self.observed.must_repeat else set(filter(copyable.has_estimators, copied))
        )
        overwritten = {name for name in copied if copyable.missed_writes(name, catch_up)}
        repeats = (
            self.observed.must_repeat or not fitted >= overwritten | copied & self.observed.changed
        )
        unpack = "TARGET = __item" if catch_up.reads_item else "pass"
        form = f"for __once in (0,):\n {unpack}\n BODY"
        body = syntax.template(form, loop, TARGET=loop.target, BODY=catch_up.body)
        code = function_code(self.source, loop, "__item, __recorder", symbols.bound, body)
        lines = code, bool(catch_up.body), catch_up.reads_item
        return Copies(tuple(sorted(copied)), *lines, bool(fitted), repeats)

    @functools.cached_property
    def iterable_text(self) -> str:
        return self.source.brief(self.loop.iter)

    @functools.cached_property
    def to_inline(self) -> dict[str, Inlinable]:
        """The functions that run in the kernel because they draw, and whose lines are yet untried."""
        is_drawing, observed = self.programs.ownership.is_drawing, self.observed
        called = (each.call.func for each in self.split.serial_calls if is_drawing(each.name))
        named = {ast.unparse(node): node for node in called if not syntax.reads(node) & self.hidden}
        untried = named.keys() - observed.inlined - observed.not_inlined
        found = {text: inlinable.find(named[text], self.namespace) for text in untried}
        return {text: each for text, each in found.items() if each}

    def is_from_inlining(self, call: ast.Call) -> bool:
        """Return whether the call is among the lines that stand in for a function's call."""
        place, inlined = (call.lineno, call.col_offset), self.observed.inlined
        places = {(each.lineno, each.col_offset) for each in self._written_calls(inlined)}
        return place in places and ast.unparse(call.func) not in inlined

    def lines_calling(self, functions: frozenset[str]) -> set[int]:
        calls = self._written_calls(functions)
        return {at for call in calls for at in range(call.lineno, (call.end_lineno or 0) + 1)}

    def _written_calls(self, functions: frozenset[str]) -> list[ast.Call]:
        """Return the calls of these functions in the cell as the user wrote it."""
        calls = syntax.calls(self.source.tree) if functions else ()
        return [call for call in calls if ast.unparse(call.func) in functions]

    @property
    def draws_on_current_figure(self) -> bool:
        blamed = {each.name for each in self.split.serial_calls}
        return "plt" in blamed or bool(
            self.programs.symbols.plotters & self.analysis.carried.keys()
        )

    def carried_in(self, *nodes: ast.stmt) -> set[str]:
        """Return the carried names that the statements use."""
        names = self.analysis.expand(syntax.reads(*nodes) | syntax.binds(*nodes))
        return names & self.analysis.carried.keys() - self.hidden

    def carried_on(self, line: int) -> str:
        """Return what a message should call the state that a line updates."""
        names = self.carried_in(*(node for node in self.split.in_kernel if node.lineno == line))
        return f"`{min(names)}`" if names else "the notebook"

    def line_of(self, name: str) -> int:
        """Return the first line that can reach the name, and that makes a call if any does."""
        simple = ast.Expr, ast.Assign, ast.AugAssign, ast.Name
        nodes = [node for node in syntax.walk(*self.loop.body) if isinstance(node, simple)]
        reaching = [node for node in nodes if name in self.analysis.expand(syntax.reads(node))]
        is_work = self.programs.symbols.is_work
        calling = [node for node in reaching if any(map(is_work, syntax.calls(node)))]
        return min((node.lineno for node in calling or reaching), default=self.loop.lineno)

    def is_before_any_effect(self, line: int) -> bool:
        """Return whether the kernel's program, on this line, has yet to finish its first statement."""
        first, *others = self.split.in_kernel or [self.loop]
        if not isinstance(first, (ast.Expr, ast.Assign)) or first.lineno in self.split.inner_lines:
            return False
        is_first = self.loop.lineno < first.lineno <= line <= (first.end_lineno or 0)
        return is_first and all(other.lineno > line for other in others)

    def start_of(self, line: int) -> int:
        """Return the first line of the kernel statement that includes this line."""
        nodes = self.split.in_kernel
        return next((n.lineno for n in nodes if n.lineno <= line <= (n.end_lineno or 0)), line)
