"""The magics' flags."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import keyword
import shlex
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from IPython import get_ipython
from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument

from nbpar.adapters.stdlib_internals import flags_of
from nbpar.runtime.common.options import LOCAL, OptionError

F = TypeVar("F", bound=Callable[..., Any])

#: The flags that are also options of the functions: name, short form, value and help.
OPTIONS = (
    (
        "workers",
        "-n",
        "N",
        "Processes to use. Default: the CPUs granted. 0 runs in the notebook's own process, where %%debug works.",
    ),
    ("seed", None, "N", "Make random draws repeat. Each rank gets streams of its own."),
    ("timeout", None, "SECONDS", "Fail if a rank takes longer than this."),
    (
        "threads",
        None,
        "N",
        "BLAS and torch threads for each worker. Default: its share of the CPUs, or 1 with --seed.",
    ),
    (
        "max_memory",
        None,
        "SIZE",
        "Stop the run if it uses more than this, such as 2GB. Default: stop just before the container or machine runs out.",
    ),
    (
        "max_procs",
        None,
        "N",
        "Stop the run if it has more processes than this. Default: 128, or 16 for each CPU if that is more.",
    ),
    (
        "on",
        None,
        "CLUSTER",
        "Run on a Dask cluster: the name of a client in the notebook, or a scheduler's address. `local` is this machine.",
    ),
)


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def option_flags(function: F) -> F:
    function = argument(
        "--quiet",
        "-q",
        action=argparse.BooleanOptionalAction,
        help="Show no progress and no hints. --no-quiet undoes a default.",
    )(function)
    for name, short, value, text in reversed(OPTIONS):
        function = argument(flag(name), *filter(None, [short]), metavar=value, help=text)(function)
    return function


def parse(magic: Any, line: str, example: str) -> argparse.Namespace:
    parser = magic.parser
    parser.allow_abbrev = False  # An abbreviation would break when a flag is added.
    try:
        arguments, unknown = parser.parse_known_args(shlex.split(line, comments=True))
    except (UsageError, ValueError, argparse.ArgumentError) as error:
        raise UsageError(f"{error}. The form is: {example}") from None
    if unknown and str(arguments.on).startswith("<"):
        raise UsageError("--on takes the client's name as it is, with no $ or braces: --on client")
    if unknown and ", " in line and unknown[0][:1] != "-":
        advice = f"Put no space after a comma. The form is: {example}"
        raise UsageError(f"{unknown[0]!r} is not understood. {advice}")
    if unknown:
        known = [name for name in flags_of(parser) if name.startswith("--")]
        close = difflib.get_close_matches("--" + unknown[0].partition("=")[0].lstrip("-"), known, 1)
        guess = f" Did you mean {close[0]}?" if close else ""
        raise UsageError(
            f"{unknown[0]!r} is not understood.{guess} The form is: {example}\n"
            f"The flags are {', '.join(name for name in known if not name.startswith('--no-'))}."
        )
    parsed: argparse.Namespace = arguments
    return parsed


def _value(text: str | bool) -> Any:
    """A number where it reads as one. The options' own checks judge it."""
    if isinstance(text, bool):
        return text
    for convert in (int, float):
        with contextlib.suppress(ValueError):
            return convert(text)
    return None if text.lower() in ("none", "default") else text


def given(arguments: argparse.Namespace, *extra: str) -> dict[str, Any]:
    names = [*(option[0] for option in OPTIONS), "quiet", *extra]
    values = {n: _value(text) for n in names if (text := getattr(arguments, n)) is not None}
    if isinstance(on := values.get("on"), str) and on.isidentifier() and on != LOCAL:
        if on not in (namespace := get_ipython().user_global_ns):
            raise UsageError(
                f"--on {on}: the notebook has no `{on}`. Make it first: {on} = distributed.Client(...)"
            )
        values["on"] = namespace[on]
    return values


@contextlib.contextmanager
def as_usage() -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        name, example = flag(error.name), error.example.strip('"')
        text = f"{name} must be {error.wanted}, as in {name} {example}; got {error.value!r}."
        if isinstance(error.value, str) and error.value.isidentifier() and error.name != "on":
            text += f" To use a variable, write {name} ${error.value}"
        elif isinstance(error.value, str) and error.value[:1] in ("$", "{"):
            text += " Is that variable defined?"
        raise UsageError(text) from None


def names(flag: str, texts: list[str] | None) -> list[str]:
    found = [part.strip() for text in texts or () for part in text.split(",")]
    for name in found:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(
                f"{flag} takes names with commas and no spaces, as in {flag} model,{'buffer' if flag == '--private' else 'opt'}; got {name!r}."
            )
    return found


def outs(texts: list[str] | None, world_size: int) -> dict[str, int | None]:
    """``--out a,b@0`` as ``{"a": None, "b": 0}``."""
    wanted: dict[str, int | None] = {}
    for part in (part.strip() for text in texts or () for part in text.split(",")):
        name, at, rank = part.partition("@")
        if not name.isidentifier() or keyword.iskeyword(name) or (at and not rank.isdecimal()):
            raise UsageError(
                f"--out takes names with commas and no spaces, as in --out loss,model@0; got {part!r}."
            )
        if at and int(rank) >= world_size:
            raise UsageError(
                f"--out {part}: the ranks are 0 to {world_size - 1}, as in --out {name}@0."
            )
        if name in wanted:
            raise UsageError(f"--out names `{name}` twice. Name it once, as in --out {name}.")
        wanted[name] = int(rank) if at else None
    return wanted
