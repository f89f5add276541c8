"""The symbol table is all that the splitter knows about the notebook."""

import ast
from collections.abc import Container, Iterable
from dataclasses import dataclass

from . import syntax

#: These calls are quick, and so are not what a loop is split for.
_QUICK = syntax.MUTATING_CALLS | syntax.words(
    "len min max abs sum round int float str bool repr format print display sorted list tuple set "
    "dict frozenset range enumerate zip reversed isinstance any all divmod get keys values items "
    "copy index count join item most_common Counter defaultdict open tqdm trange dump"
)
_QUICK_MATH = syntax.words("sqrt exp log log2 log10 floor ceil isnan isinf isfinite isclose")
#: These can take long without making any call.
HEAVY = (*syntax.LOOPS, *syntax.COMPREHENSIONS, ast.MatMult, ast.Pow)


def could_be_slow(call: ast.Call, user_callables: Container[str]) -> bool:
    if (name := syntax.callee(call)).startswith("__"):
        return False
    if name in _QUICK:  # The user's own function is work, whatever it is called.
        return isinstance(call.func, ast.Name) and name in user_callables
    return not (name in _QUICK_MATH and syntax.root_of(call.func) == ("math", 1))


@dataclass(frozen=True)
class Choices:
    """This is what has been decided about a loop, beyond what its syntax shows."""

    #: Each worker may change its own copy of these, and the notebook's stay as they were.
    private: frozenset[str] = frozenset()
    #: Each worker has a copy of these, and the notebook's follow its changes.
    copied: frozenset[str] = frozenset()
    #: Workers work out for themselves whether a key is in one of these carried containers.
    asked: frozenset[str] = frozenset()
    #: These were seen to change, and these lines were seen to draw, so they stay in the kernel.
    changed: frozenset[str] = frozenset()
    drawing: frozenset[int] = frozenset()


@dataclass(frozen=True)
class SymbolTable:
    """This is the role of each name. It holds none of the user's objects, so it can be cached."""

    bound: set[str]
    choices: Choices
    #: An iteration may read these without having set them, if a branch is skipped.
    maybe_carried: set[str]
    #: Only the kernel can use these names. Each has the reason, worded to follow "which".
    carried: dict[str, str]
    #: This gives, for each name, itself and the globals that its code can use.
    links: dict[str, set[str]]
    #: The kernel's program changes the objects of these names.
    mutated: set[str]
    #: These among them have no other name. A DataFrame has the columns that are attributes.
    unaliased: dict[str, set[str] | None]
    #: These are figures, files and the like, those that make figures, and all that are for drawing.
    kernel_only: set[str]
    plotters: set[str]
    figures: set[str]
    user_callables: set[str]
    #: A function could rebind these names, or change their objects.
    mutable: set[str]

    @property
    def local(self) -> set[str]:
        """Return the names that a worker may set or change."""
        return self.bound | self.choices.private | self.choices.copied

    def expand(self, names: Iterable[str]) -> set[str]:
        """Return the names, and the globals that their code can use."""
        return {linked for name in names for linked in self.links.get(name, (name,))}

    def used_by(self, *nodes: ast.AST) -> set[str]:
        """Return the names that the nodes read, directly or through the code that they call."""
        return self.expand(syntax.reads(*nodes))

    def is_work(self, node: ast.AST, figures: Container[str] = ()) -> bool:
        """Return whether the node is a call that could be slow, and is not made on a figure."""
        if not isinstance(node, ast.Call) or not could_be_slow(node, self.user_callables):
            return False
        root, _ = syntax.root_of(node.func) or ("", 0)
        return root not in self.kernel_only and root not in figures
