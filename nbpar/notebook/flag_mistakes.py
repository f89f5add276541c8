"""This module says what the user probably meant by a word that a magic does not understand."""

import difflib
import keyword
import re

from nbpar.runtime.common.options import WORKERS_ELSEWHERE

#: These are the flags of other tools and of `nbpar.map`, and what to do in their place.
_OTHER_FLAGS = {
    f"{WORKERS_ELSEWHERE} j p np jobs cores cpus procs nproc": "Did you mean --workers?",
    "chunksize chunk_size batch_size": "Leave it out: nbpar sizes the chunks as it goes.",
    "verbose v progress progress_bar": "Progress shows by itself, and --quiet hides it.",
    "i in input inputs": "Leave it out: the variables that the cell reads are sent by themselves.",
    "to if_changed": "That is an option of nbpar.map, and not of the magics.",
    "idle_timeout": "That is a default: %nbpar config --idle-timeout 600.",
}
_SWITCHES = "--loop", "--resume", "--ddp", "--quiet", "-q"
_TAKE_NAMES = "--out", "-o", "--keep", "--private"


def explain(word: str, words: list[str], known: list[str], example: str) -> str:
    """Return the message for the first of a line's words that is not one of the ``known`` flags."""
    # An equal word may come earlier, as the value of a flag.
    before = words[: len(words) - 1 - words[::-1].index(word)]
    if "--on" in before and any(other.startswith("<") for other in before):
        return "--on takes the client's name as it is, with no $ or braces: --on client"
    advice = _about_flag(word, known) if word.startswith("-") or "=" in word[1:] else ""
    advice = advice or _about_place(word, before) or _about_flag(word, known)
    listed = ", ".join(name for name in known if not name.startswith("--no-"))
    parts = f"{word!r} is not understood.", advice, f"The form is: {example}"
    return f"{' '.join(filter(None, parts))}\nThe flags are {listed}."


def _about_flag(word: str, known: list[str]) -> str:
    name = word.partition("=")[0].lstrip("-")
    for names, advice in _OTHER_FLAGS.items():
        if name.replace("-", "_") in names.split() and name != word and f"--{name}" not in known:
            return advice
    others = [flag[2:] for flag in known if flag != word]
    close = difflib.get_close_matches(name.lower(), others, 1)
    return f"Did you mean --{close[0]}?" if close else ""


def _about_place(word: str, before: list[str]) -> str:
    """Explain a word by the flag, and the value, that come before it."""
    flag, value = ["", "", *before][-2:]
    if word.startswith("-"):
        return ""
    if value in _SWITCHES and word.lower() in ("true", "false", "yes", "no", "0", "1"):
        return f"{value} takes no value."
    if "=" in (word, value[-1:]):
        return "Put a space between a flag and its value, and no `=`."
    if value.endswith(",") or word.startswith(","):
        return "Put no space after a comma, or before one."
    if keyword.iskeyword(word) or "(" in word:
        return "The cell's code starts on the next line."
    if flag in _TAKE_NAMES and word.isidentifier():
        return f"Put commas between the names: {flag} {value},{word}."
    if flag == "--max-memory" and re.fullmatch(r"(?i)[kmgt](i?b)?", word):
        return f"Put no space in a size: {flag} {value}{word}."
    return f"Did you mean --workers {word}?" if word.isdecimal() and not before else ""


def about_value(flag: str, value: str) -> str:
    """Return what to add to the error for a flag's bad value."""
    if flag == "--workers" and value.lower() in ("all", "auto", "max"):
        return " Leave the flag out to use every CPU."
    if value.isidentifier():
        return f" To use a variable, write {flag} ${value}"
    if re.match(r"[^\W\d]\w*[-+*/.(\[]", value):
        return f" To use an expression, write {flag} {{{value}}}"
    return ""
