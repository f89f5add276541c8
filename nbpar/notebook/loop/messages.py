"""These are the messages between the kernel and a loop's workers, besides items and logs."""

import enum
import re
import types
from typing import Any, NamedTuple

#: The variables that nbpar adds to the notebook for the length of a loop start with this.
OWN_PREFIX = "_nbpar_"
#: The variables of a module's function, whose lines stand in for its call, start with this.
MODULE_PREFIX = f"{OWN_PREFIX}module"


def is_own_name(name: str) -> bool:
    return name.startswith((OWN_PREFIX, f"_{OWN_PREFIX}"))


def with_users_names(text: str) -> str:
    """Replace nbpar's own variables in a message by the names that they stand for."""
    return re.sub(rf"(?<=`)_?{OWN_PREFIX}(each_|(late|module)?\d+_)?", "", text)


class Copies(NamedTuple):
    """This is the carried state that each worker keeps a copy of. See `worker.copies`."""

    names: tuple[str, ...]
    #: These are the body's quick statements that change the copies, whether there are any, and
    #: whether they read the item.
    catch_up: types.CodeType
    has_lines: bool
    reads_item: bool
    #: These say whether to remove estimators' earlier fits, and to repeat an iteration.
    removes_fits: bool
    repeats: bool


class WorkerProgram(NamedTuple):
    """This is the workers' half of a split loop, with what they must know to check it."""

    code: types.CodeType
    #: This does the same, and looks for changes after each statement, to find the one at fault.
    probing_code: types.CodeType
    copies: Copies | None
    #: These names are sent, and these must not be, because a worker's copy would be stale.
    sent: tuple[str, ...]
    absent: frozenset[str]
    private: frozenset[str]
    #: The loop sets these names. Both programs read the mutable objects of `read_by_both`.
    bound: frozenset[str]
    read_by_both: tuple[str, ...]
    #: These temporaries stay in the worker, and these go to the kernel partway through the body.
    temporaries: tuple[str, ...]
    handed_over: tuple[str, ...]
    #: These were taken for temporaries. The worker stops if it reads one that is not set.
    maybe_carried: frozenset[str]
    #: For each kernel line that more of the workers' program follows, these give the temporaries
    #: which that part reads, and those which it may change.
    read_later: dict[int, tuple[str, ...]]
    changed_later: dict[int, tuple[str, ...]]
    #: The kernel writes to these carried names before the workers' program is over.
    written_early: frozenset[str]
    #: These are the kernel's lines in an inner loop, those that can `break`, and its last.
    inner_lines: frozenset[int]
    break_lines: frozenset[int]
    last_line: int
    #: This is set if more of the workers' program may follow the kernel's last statement.
    ends_in_worker: bool
    #: The kernel's program may change a value from the log, or may leave some values unread.
    may_mutate: bool
    may_skip: bool
    #: This is set if it is known that no item can change.
    simple_items: bool = False
    #: A failed iteration gets this many more tries, and with `collects` it is then left out.
    retries: int = 0
    collects: bool = False

    @property
    def copied(self) -> tuple[str, ...]:
        return self.copies.names if self.copies else ()


class NoValue(enum.Enum):
    """This stands for a temporary's value where there is none."""

    UNSET = enum.auto()
    DELETED = enum.auto()
    #: The iteration set it, but the value was dropped or cannot be sent.
    LOST = enum.auto()


class LastValuesQuery(NamedTuple):
    """This asks a worker for its temporaries when the loop is over."""

    #: This gives, for each temporary, the last iteration that counts.
    limits: dict[str, int]
    #: The kernel still has the items from this iteration on, and the logs of these iterations.
    items_from: int
    logs: frozenset[int]


class LastValuesReply(NamedTuple):
    """This is a worker's answer to a `LastValuesQuery`."""

    #: These give the iteration that last set each name, or -1, and the value if that is the limit.
    indices: dict[str, int]
    values: dict[str, Any]
