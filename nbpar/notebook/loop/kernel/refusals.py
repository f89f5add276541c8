"""This module refuses the loops that cannot be split before they start, each with a remedy."""

import ast
from collections.abc import Iterable

from nbpar.errors import LoopError
from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.outline import Outline
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.compile.split_result import SerialCall
from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.messages import with_users_names
from nbpar.notebook.loop.tracking import estimators, objects
from nbpar.notebook.loop.tracking.values import notebook_code
from nbpar.notebook.source import Source
from nbpar.transfer.code.code_names import names_in

_UNREADABLE = syntax.words("exec globals locals")
_RESETS = syntax.words("load_state_dict reset_parameters apply copy_")


def refusal(
    source: Source, line: int, problem: str, remedy: str, effects: str = "were not applied"
) -> LoopError:
    return LoopError(
        f"line {line} cannot be split: {with_users_names(problem)}.\n    {source.line(line)}\n"
        f"  The loop's effects {effects}. {with_users_names(remedy)}"
    )


def cannot_resume(problem: str, remedy: str = "") -> LoopError:
    advice = f"{remedy} To compute every iteration again, run the cell without --resume.".strip()
    return LoopError(with_users_names(f"The loop cannot be resumed: {problem}.\n  {advice}"))


def _refuse(line: int, problem: str, remedy: str) -> CannotSplit:
    return CannotSplit(problem, remedy, line, refuse=True)


def check_readable(outline: Outline) -> None:
    """Raise `CannotSplit` if the syntax does not show which variables the loop uses."""
    for node in ast.walk(outline.loop.target):
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            problem = f"the loop assigns each item to `{ast.unparse(node)}`"
            raise _refuse(node.lineno, problem, "Loop over a plain name.")
    for node in outline.nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            name = node.func.id
            if name in _UNREADABLE or (name == "vars" and not node.args):
                problem = f"`{name}()` hides which variables the loop uses"
                raise _refuse(node.lineno, problem, "Keep the values in a dict.")
        elif isinstance(node, ast.alias) and node.name == "*":
            problem = "`import *` hides which variables the loop sets"
            raise _refuse(node.lineno, problem, "Import before the loop.")


def check(plan: Plan) -> None:
    """Raise `CannotSplit` if the plan would gain nothing, or give a wrong result."""
    _check_work(plan)
    if plan.analysis.private:
        _check_private(plan)
        _check_training(plan)


def dependent_calls(plan: Plan) -> list[SerialCall]:
    """Return the calls that stay in the kernel for another reason than a figure or a file."""
    is_kernel_only = plan.programs.ownership.is_kernel_only
    return [each for each in plan.split.serial_calls if not is_kernel_only(each.name)]


def _check_work(plan: Plan) -> None:
    serial_calls = plan.split.serial_calls
    if not serial_calls or plan.split.has_work:
        return
    dependent = dependent_calls(plan)
    # The slow call is more likely to be the fit than the setting before it.
    in_order = sorted(dependent, key=lambda each: syntax.callee(each.call) == "set_params")
    call, name, reason = first = (in_order or serial_calls)[0]
    if not dependent:
        does = plan.programs.ownership.effect_behind(name) or f"needs `{name}`"
        problem = f"`{plan.source.brief(call)}` {does}, and no other call is left for the workers"
        is_helper = syntax.callee(call) in plan.programs.symbols.user_callables - plan.hidden
        is_helper &= plan.programs.ownership.is_drawing(name)
        remedy = "Compute the values on a line of the loop, and pass them to the function."
        raise CannotSplit(problem, remedy * is_helper, call.lineno)
    problem = f"`{plan.source.brief(call)}` depends on `{name}`, which {reason}"
    raise _refuse(call.lineno, problem, _remedy_for(plan, first))


def _remedy_for(plan: Plan, serial_call: SerialCall) -> str:
    analysis, calls, (call, name, _) = plan.analysis, plan.outline.calls, serial_call
    if _optimizers(plan, analysis.mutated.keys() - analysis.bound):
        return (
            "Training steps follow one another: use %%nbpar --ddp, or split a loop over whole runs."
        )
    if any(map(estimators.continues, analysis.reachable(name).objects)):
        return "With warm_start=True each fit begins at the one before. Set it to False."
    if any(syntax.callee(each) == "shuffle" and name in syntax.reads(each) for each in calls):
        return f"Give each iteration a shuffled copy of its own, as rng.permutation({name}) is."
    if name not in analysis.expand(syntax.reads(call)):
        blocks = (node for node in plan.outline.nodes if isinstance(node, (ast.With, ast.Try)))
        around = (node for node in blocks if node.lineno <= call.lineno <= (node.end_lineno or 0))
        if name in syntax.reads(*around):
            return f"Use `{name}` after the `with` or `try` block, and not inside it."
        return (
            f"`{name}` decides whether the call is made: filter the items before the loop, or make "
            "the call before that test."
        )
    return (
        "Nothing is left for the workers: move the slow part to a line that does not "
        "depend on earlier iterations, or drop --loop."
    )


def _optimizers(plan: Plan, names: Iterable[str]) -> list[str]:
    kinds = objects.loaded("torch.optim", "Optimizer")
    held = {name: plan.analysis.reachable(name).objects for name in sorted(names) if kinds}
    return [name for name, found in held.items() if any(isinstance(o, kinds) for o in found)]


def _check_training(plan: Plan) -> None:
    """Refuse a training loop with private copies, which would run but train nothing."""
    analysis, calls = plan.analysis, plan.outline.calls
    mentioned = set(map(syntax.callee, calls))
    for obj in analysis.objects_of(analysis.used):
        if callable(obj) and (code := notebook_code(obj, plan.namespace)):
            mentioned |= names_in(code).mentioned
    names = _optimizers(plan, analysis.private & analysis.used)
    if names and "step" in mentioned and not mentioned & _RESETS:
        line = next((c.lineno for c in calls if syntax.callee(c) == "step"), plan.line_of(names[0]))
        problem = (
            f"with --private {names[0]}, each worker would train a copy of the model on some of "
            "the items, and the notebook's model would learn nothing"
        )
        remedy = "Use %%nbpar --ddp, or make the model and its optimizer inside the loop."
        raise _refuse(line, problem, remedy)


def _check_private(plan: Plan) -> None:
    analysis = plan.analysis
    for part in syntax.walk(*plan.programs.kernel_body):
        if isinstance(part, ast.Name) and (names := analysis.expand([part.id]) & analysis.private):
            problem = f"it runs in the notebook, and `{min(names)}` is private to each worker"
            remedy = f"Take what you need from `{min(names)}` on a line of its own before it."
            raise _refuse(part.lineno, problem, remedy)
