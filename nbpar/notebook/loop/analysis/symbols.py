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


@dataclass(frozen=True)
class SymbolTable:
    """This is the role of each name. It holds none of the user's objects, so it can be cached."""

    bound: set[str]
    private: frozenset[str]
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
    #: These are figures, files and the like, and those among them that make figures and axes.
    kernel_only: set[str]
    plotters: set[str]
    user_callables: set[str]
    #: A function could rebind these names, or change their objects.
    mutable: set[str]

    def expand(self, names: Iterable[str]) -> set[str]:
        """Return the names, and the globals that their code can use."""
        return {linked for name in names for linked in self.links.get(name, (name,))}

    def used_by(self, *nodes: ast.AST) -> set[str]:
        """Return the names that the nodes read, directly or through the code that they call."""
        return self.expand(syntax.reads(*nodes))

    def is_work(self, node: ast.AST, figures: Container[str] = ()) -> bool:
        """Return whether the node is a call that could be slow, and is not made on a figure."""
        if not isinstance(node, ast.Call) or (name := syntax.callee(node)).startswith("__"):
            return False
        if name in _QUICK:  # The user's own function is work, whatever it is called.
            return isinstance(node.func, ast.Name) and name in self.user_callables
        root, _ = syntax.root_of(node.func) or ("", 0)
        if root == "math" and name in _QUICK_MATH:
            return False
        return root not in self.kernel_only and root not in figures
