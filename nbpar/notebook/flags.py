"""This module declares the magics' flags, and turns the line after a magic into their values."""

import argparse
import contextlib
import keyword
import re
import shlex
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from IPython import get_ipython
from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument
from IPython.utils.text import DollarFormatter

from nbpar.adapters.stdlib_internals import flags_of
from nbpar.runtime.common.options import LOCAL, OptionError
from . import flag_mistakes

F = TypeVar("F", bound=Callable[..., Any])

#: These flags are also keywords of the public functions.
_OPTION_FLAGS = {
    "workers": "Processes to use. Default, or -1: the CPUs granted. "
    "0 runs in the notebook's own process, where %%debug works.",
    "seed": "Make random draws repeat. Each rank gets streams of its own.",
    "timeout": "Fail if a rank takes longer than this.",
    "threads": "BLAS and torch threads for each worker. "
    "Default: its share of the CPUs, or 1 with --seed.",
    "max_memory": "Stop the run if it uses more than this, such as 2GB. "
    "Default: stop just before the container or machine runs out.",
    "max_procs": "Stop the run if it has more processes than this. "
    "Default: 128, or 16 for each CPU if that is more.",
    "on": "Run on a Dask cluster: the name of a client in the notebook, or a scheduler's address. "
    "`local` is this machine.",
}
_METAVARS = {"timeout": "SECONDS", "max_memory": "SIZE", "on": "CLUSTER"}
_BEFORE_COMMENT = re.compile(r"""('[^']*'|"[^"]*"|\{[^{}]*\}|[^#])*""")
#: Word processors and web pages turn two hyphens into one of these dashes.
_DASH = re.compile(r"(?<!\S)[\u2013\u2014]-?(?=\w\w)")
_HELP = {"--help", "-h", "-help", "-?", "?"}


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def option_flags(function: F) -> F:
    """Add the flags that both magics take. Decorators apply last to first, hence the order."""
    function = argument("--help", "-h", action="store_true", help="Show this help.")(function)
    text = "Show no progress and no hints. --no-quiet undoes a default."
    function = argument("--quiet", "-q", action=argparse.BooleanOptionalAction, help=text)(function)
    for name, text in reversed(_OPTION_FLAGS.items()):
        spellings = [flag(name), "-n"] if name == "workers" else [flag(name)]
        function = argument(*spellings, metavar=_METAVARS.get(name, "N"), help=text)(function)
    return function


def words_in(line: str, local_names: Mapping[str, Any]) -> list[str]:
    """Split a magic's line, without its comment and with the values of $name and {expression}.

    IPython would also evaluate the comment, and leave the whole line as it is after any error.
    """
    text = "".join(found[0] for found in [_BEFORE_COMMENT.match(line)] if found).strip()
    try:
        text = DollarFormatter().vformat(text, [], {**get_ipython().user_ns, **local_names})
    except Exception as error:
        guess = " Is that variable defined?" if isinstance(error, NameError) else ""
        raise UsageError(
            f"A $name or {{expression}} in `{text}` gave {type(error).__name__}: {error}.{guess}"
        ) from None
    # Python does the same to the names in code, so that the micro sign is the Greek letter there.
    text = _DASH.sub("--", unicodedata.normalize("NFKC", text))
    try:
        return shlex.split(text)
    except ValueError:
        raise UsageError(
            f"`{text}` has an open quote or a stray backslash. Flags need no quotes, as in "
            "%%nbpar --workers 4 --out loss"
        ) from None


def asks_for_help(words: list[str]) -> bool:
    return words == ["help"] or not _HELP.isdisjoint(words)


def parse(magic: Any, words: list[str], example: str) -> argparse.Namespace:
    parser = magic.parser
    parser.allow_abbrev = False  # An abbreviation would break when a flag is added.
    known = [name for name in flags_of(parser) if name.startswith("--")]
    # argparse would read `-out` as `-o ut`.
    unknown = [word for word in words if f"-{word.partition('=')[0]}" in known]
    if not unknown:
        try:
            arguments, unknown = parser.parse_known_args(words)
        except (UsageError, argparse.ArgumentError) as error:
            raise UsageError(f"{error}. The form is: {example}") from None
    if unknown:
        raise UsageError(flag_mistakes.explain(unknown[0], words, known, example))
    parsed: argparse.Namespace = arguments
    return parsed


def value_of(text: str | bool) -> Any:
    """Convert a flag's text to a number or None if it reads as one. `Options` checks the result."""
    if isinstance(text, bool):
        return text
    for convert in (int, float):
        with contextlib.suppress(ValueError):
            return convert(text)
    return None if text.lower() in ("none", "default") else text


def options_in(arguments: argparse.Namespace, *extra: str) -> dict[str, Any]:
    """Return the options that the flags set. The name of a client is looked up in the notebook."""
    names = [*_OPTION_FLAGS, "quiet", *extra]
    values = {n: value_of(text) for n in names if (text := getattr(arguments, n)) is not None}
    if isinstance(on := values.get("on"), str) and on.isidentifier() and on != LOCAL:
        if on not in (namespace := get_ipython().user_global_ns):
            remedy = f"Make it first: {on} = distributed.Client(...)"
            raise UsageError(f"--on {on}: the notebook has no `{on}`. {remedy}")
        values["on"] = namespace[on]
    return values


@contextlib.contextmanager
def as_usage() -> Iterator[None]:
    """Turn an error in an option into a usage error in terms of its flag."""
    try:
        yield
    except OptionError as error:
        name, example = flag(error.name), error.example.strip('"')
        text = f"{name} must be {error.wanted}, as in {name} {example}; got {error.value!r}."
        if error.name != "on":
            text += flag_mistakes.about_value(name, str(error.value))
        raise UsageError(text) from None


def _split(texts: list[str] | None) -> list[str]:
    return [part.strip() for text in texts or () for part in text.split(",")]


def _require_name(name: str, flag: str, example: str, got: str) -> None:
    if not name.isidentifier() or keyword.iskeyword(name):
        form = f"{flag} takes names with commas and no spaces, as in {flag} {example}"
        raise UsageError(f"{form}; got {got!r}.")


def names(flag: str, texts: list[str] | None) -> list[str]:
    for name in (found := _split(texts)):
        _require_name(name, flag, "model,buffer" if flag == "--private" else "model,opt", name)
    return found


def outs(texts: list[str] | None, world_size: int) -> dict[str, int | None]:
    """Parse ``--out a,b@0`` into ``{"a": None, "b": 0}``."""
    wanted: dict[str, int | None] = {}
    for part in _split(texts):
        name, at, rank = part.partition("@")
        _require_name(name if rank.isdecimal() else part, "--out", "loss,model@0", part)
        if at and int(rank) >= world_size:
            ranks = f"the ranks are 0 to {world_size - 1}"
            raise UsageError(f"--out {part}: {ranks}, as in --out {name}@0.")
        if name in wanted:
            raise UsageError(f"--out names `{name}` twice. Name it once, as in --out {name}.")
        wanted[name] = int(rank) if at else None
    return wanted
