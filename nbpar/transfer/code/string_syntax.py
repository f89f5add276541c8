"""This module tells SQL, formulas and expressions from ordinary text, and finds their names."""

import enum
import functools
import re
from typing import NamedTuple

#: A longer string is taken for data.
_LONGEST = 50_000

_NAME = r"[^\W\d]\w*"
WORD = re.compile(rf"\b{_NAME}")
#: These are the parts that `str.format`, ``%`` or an f-string fills in.
_GAP = re.compile(r"\{\w*(?:[!:][^{}]*)?\}|%s|%\(\w+\)s")
_FILLED = "0"

_SQL_COMMENT = re.compile(r"--[^\n]*|/\*.*?\*/|'[^']*'", re.DOTALL)
_SQL_START = re.compile(
    r"[\s(]*(?:select\b|(?:with|insert|create|copy|explain|update|delete|union|0)\b.*\bselect\b"
    r"|(?:(?:left|right|inner|outer|full|cross)\s+)*(?:from|join|describe|summarize|(?:un)?pivot)"
    r"\s+\S+\s*(?:$|[,;]|(?:\w+\s+)?(?:select|where|join|on|using|limit|order|group)\b))",
    re.IGNORECASE | re.DOTALL,
)
_SQL_PROSE = re.compile(
    r"\s*select\s+(?:(?:the|an?|some|your)\s+\w+\s|(?:(?!(?:from|as|distinct|case|top|all|not|is"
    r"|and|or|in|like|between|interval)\b)[a-z]+\s+){3})(?<!from\s)(?<!as\s)",
    re.IGNORECASE,
)
_SQL_TOKEN = re.compile(r"\w+|[(),]")
_BEFORE_TABLE = {"from", "join", "describe", "summarize", "pivot", "unpivot", "copy", "table"}
_AFTER_TABLES = {"select", "where", "group", "order", "having", "limit", "window", "qualify"}

#: Most ordinary text starts with three words, which no formula or expression does.
_PLAIN_START = re.compile(
    r"(?!(?:select|with|insert|create|copy|explain|update|delete|union|left|right|inner|outer|full"
    r"|cross|from|join|describe|summarize|(?:un)?pivot|not|lambda)\b)"
    r"\w+[,.:]? (?!(?:and|or|not|in|is|if|for)\b)\w+ \w",
    re.IGNORECASE,
)

_LITERAL = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`")
_KEYWORD = re.compile(r"\b(?:and|or|not|in|is|if|else|for|lambda)\b")
_TWO_WORDS = re.compile(r"[\w)\]][ \t]+[\w(]")
#: This matches an address, a file's name in a folder, and a rough number such as ``~5``.
_NOT_CODE = re.compile(r"://|^[^\s(]*/[^\s(]*\.[a-z]\w{0,7}$|(?:^|\s)~\d")
_OPERATOR = re.compile(r"[-+*/<>=&|^%@(\[]")
_TERM = re.compile(rf"(?<![\w.])(@?)({_NAME})((?:\.{_NAME})*)(\(|\[|\s*=(?!=))?")
_PATH = re.compile(r"~?[\w./\\-]+")


class Syntax(enum.Enum):
    """This says what a string looks like."""

    TEXT = enum.auto()
    #: This is one name, such as a column's.
    NAME = enum.auto()
    #: This could be an expression or a file's name, such as ``a/b``.
    PATH = enum.auto()
    EXPRESSION = enum.auto()
    FORMULA = enum.auto()
    SQL = enum.auto()


class Term(NamedTuple):
    """This is a name in a string, with the attributes that follow it."""

    name: str
    attributes: tuple[str, ...] = ()
    #: This says whether it is called, or is marked as a variable with ``@``.
    is_called: bool = False
    is_marked: bool = False


class Reading(NamedTuple):
    """This is what a string would mean as code."""

    syntax: Syntax
    terms: tuple[Term, ...] = ()
    #: This says whether a table or a term is filled in when the code runs.
    has_gap: bool = False


_TEXT = Reading(Syntax.TEXT)


def read(text: str) -> Reading:
    if text.isidentifier():
        return Reading(Syntax.NAME, (Term(text),))
    if len(text) > _LONGEST or _PLAIN_START.match(text):
        return _TEXT
    filled, gaps = _GAP.subn(_FILLED, text)
    sql = _SQL_COMMENT.sub(" ", filled)
    if _SQL_START.match(sql) and not _SQL_PROSE.match(sql):
        tables = _tables(sql)
        terms = tuple(Term(name) for name in tables if name != _FILLED)
        return Reading(Syntax.SQL, terms, _FILLED in tables)
    code = _KEYWORD.sub("+", _LITERAL.sub(_FILLED, filled))
    if _TWO_WORDS.search(code) or _NOT_CODE.search(filled):
        return _TEXT
    if _PATH.fullmatch(filled):
        syntax = Syntax.FORMULA if re.fullmatch(rf"~{_NAME}", text) else Syntax.PATH
    elif "~" in code and "~/" not in code and not re.search(r"[&|(]\s*~|@", code):
        syntax = Syntax.FORMULA
    elif _OPERATOR.search(code):
        syntax = Syntax.EXPRESSION
    else:
        return _TEXT
    terms = tuple(
        Term(name, tuple(dotted.split(".")[1:]), after == "(", bool(mark))
        for mark, name, dotted, after in _TERM.findall(code)
        if not after.endswith("=")  # That is a keyword argument, or a column that is being set.
    )
    return Reading(
        syntax,
        terms,
        (gaps > 0 and syntax is not Syntax.PATH) or code.rstrip().endswith(("~", "+")),
    )


#: This is `read` for the strings of code, which are read again in each run.
read_constant = functools.lru_cache(maxsize=4096)(read)


def _tables(sql: str) -> list[str]:
    """Return the words that stand where a query names a table."""
    tables, last = [], ""
    in_list = [False]  # For each open parenthesis, this says whether a comma leads to a table.
    for token in _SQL_TOKEN.findall(sql):
        word = token.lower()
        if word == "(":
            in_list.append(False)
        elif word == ")":
            in_list = in_list[:-1] or [False]
        elif last in _BEFORE_TABLE or (last == "," and in_list[-1]):
            tables.append(token)
        if word in _BEFORE_TABLE or word in _AFTER_TABLES:
            in_list[-1] = word in _BEFORE_TABLE
        last = word
    return [*tables, _FILLED] if last in _BEFORE_TABLE else tables
