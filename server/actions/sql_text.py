"""Tells SQL from prose, and finds where one gives way to the other.

This only routes text. What may run is for the engine to decide, so a write is SQL too.
"""

import re
from difflib import SequenceMatcher
from functools import cache

from sql_env.server.actions.table import NAME_VERBS, SQL_VERBS

# Whether text is SQL shows in its first words. Looking no further keeps a whole parse linear.
_GLANCE = 400

_COMMENTS = re.compile(r"(?:[\s(]++|--[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
STARTS_WRITE = r"""(?i:
    (?:insert|replace) \s++ (?:or\s++\w++\s++)? into\b
  | update \s++ (?:or\s++\w++\s++)? (?:["`\[][^"`\]\n]{1,200}+.|\S{1,200}+) \s++
    (?:as\s++\w++\s++)? set\b
  | delete \s++ from\b
  | merge \s++ into \s++ (?:\S{1,200}+\s++){1,3}? using\b
  | begin (?:[ ]\w++){0,2}+ ;
)"""
_STATEMENT = re.compile(
    rf"""(?: select\b
      | with \s++ (?:recursive\s++)? (?:\w++|["`\[][^"`\]]*+.) \s*+ (?:\([^()]*+\)\s*+)?
        as \s*+ (?:not\s++)? (?:materialized\s*+)? \(
      | values \s*+ \(
      | explain \s++ (?:query\s++plan|select|with|insert|update|delete)\b
      | {STARTS_WRITE}
      | (?:create|drop|alter|truncate) \s++ (?:temp\w*+\s++|unique\s++|virtual\s++)?
        (?:table|view|index|trigger|database)\b
      | pragma \s++ \S
      | (?:attach|detach) \s*+ (?:database\b|['"])
      | vacuum \s++ (?:\w++\s++)? into\b
      | (?:vacuum|analyze|reindex|detach|begin|commit|rollback|savepoint|release)
        (?:[ ]++[\w.]++)? [ ]*+ (?:;|\Z)
      | (?-i: WITH|INSERT|UPDATE|DELETE|CREATE|DROP|ALTER|ATTACH|DETACH|VACUUM|PRAGMA|EXPLAIN
            | BEGIN|ROLLBACK ) \b
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_QUOTED = re.compile(r"""(?<!\w)'[^']*+'?|"[^"]*+"?|`[^`]*+`?|\[[^\]]*+\]?|--.*+|/\*(?s:.*)""")
_SQL_SIGNS = re.compile(r"[*=;<>|]|\w\(|\w\.\w")
_SQL_CLAUSES = re.compile(r"\b(?:from|where|join|select|group by|order by)\b", re.IGNORECASE)
_ENGLISH = re.compile(
    r"(?<=\s)(?:the|me|who|whose|which|that|are|what|how|please|their|every|each|there|does)\s+"
    r"(?!(?:from|as|where|on|join|is|in|and|or)\b)\w",
    re.IGNORECASE,
)
_SELECT_ALL = re.compile(r"select all \w+ \w+ (?!.*\bfrom\b)", re.IGNORECASE | re.DOTALL)
_REQUEST = re.compile(
    r"(?:find|show|list|give|get|tell|count|return|display|fetch|calculate|compute|what|which|who"
    r"|whose|when|how|why|is|are|do|does|did|can|could|please|i|let)\b(?!\s*\()",
    re.IGNORECASE,
)

_LITERALS = r"""
    (?<=\w)'(?:s|t|d|m|ll|re|ve)(?=\s)  # An apostrophe of prose opens no string.
  | (?<=\b[eE])'(?:[^'\\]|\\.)*+' | (?<![\w$])\$(?P<tag>[A-Za-z_]{0,20}+)\$[^$]*+\$(?P=tag)\$
  | '[^']*+' | "[^"]*+" | `[^`\n]++` | \[[^\[\]\n]*+\] | /\*.*?(?:\*/|\Z)
"""
_KEYWORD = (
    r"(?i:as|from|where|and|or|not|on|in|is|like|between|join|left|inner|cross|group|order|by"
    r"|having|limit|union|intersect|except|select|distinct|case|when|then|else|end|asc|desc|with"
    r"|using|collate|glob|right|full|natural|window|offset|over|partition)\b"
)
_PROSE_LINE = rf"""
    (?:This|That|These|The|It|I|We|Here|Let|Note|Now|Next|Please|Hope)
    (?:'[a-z]|,[ ][a-z]++[ ](?!{_KEYWORD})[a-z]|[ ](?:is[ ](?:an?|the|my)\b|(?!{_KEYWORD})[a-zS]))
  | [A-Z][A-Za-z0-9 ]{{1,30}}+:(?:\s|\*\*|\Z) | \*\*\w | \#++[ ]
  | (?:{NAME_VERBS}|{SQL_VERBS})\b (?![ ]*+(?:,|\.\w)) (?![ ]++{_KEYWORD})
  | (?i:wait|hmm++|actually|but)[,.]?[ ](?!{_KEYWORD})[A-Za-z]
  | (?!{_KEYWORD})[A-Z][a-z]++(?:[ ](?!{_KEYWORD})[a-z]++\b){{2}}
  | (?:[-*][ ]|\d\.[ ]|\()?[A-Z][a-z]++(?:,?[ ][a-z]++){{2,40}}+\)?\.\)?[ \r]*+(?:\n|\Z)
  | [-*][ ](?:(?!{_KEYWORD})[A-Za-z]++\b[ ]?){{3}} | [^\x00-\x7f][^\n'"]{{0,400}}?[\u3002\uff1a]
"""
_PROSE_PARAGRAPH = rf"(?!{_KEYWORD})[A-Z][a-z]++,?[ ](?!{_KEYWORD})[a-z]++[ ][a-z]"
_MARKUP = r"""
    ``` | ~~~ | \[/[A-Z]++\] | </\w++> | <[|\uff5c]\w[^<>]{0,40}+>
  | (?i:<(?:think|thinking|sql|solution|answer|tool_call|observation|tool_response|end_of_turn)>)
"""
_NEXT_VERB = rf"[*`]*+(?:{SQL_VERBS})[*:\s]++(?=```|`?(?i:select|with)\b)"
OPEN_ENDED = rf"""
    {_MARKUP} | ; | [.:!\n][ ]*+{_NEXT_VERB} | \n[ \t]*+(?:{_PROSE_LINE})
  | \n[ \t\r]*+\n(?:{_PROSE_PARAGRAPH}) | [.!\n](?=assistantfinal)
  | (?<!\d)\.(?=\s*+\Z)
"""
"""What ends SQL that no fence or tag encloses."""
_UNFINISHED = re.compile(r"(?:[,(=]|\b(?i:select|distinct|from|join|where|and|or|by|on|as))\s*+\Z")


def starts_sql(text: str, start: int = 0, *, glance: bool = False) -> bool:
    """Tell whether a statement begins at `start`. A `glance` gives up on very long comments."""
    comments = _COMMENTS.match(text, start, start + _GLANCE if glance else len(text))
    assert comments is not None
    head = text[comments.end() : comments.end() + _GLANCE]
    if not _STATEMENT.match(head):
        return False
    if head[0].isupper() and head[1].isupper():
        return True
    words = _QUOTED.sub("0", head.partition("\n")[0])
    return bool(_SQL_SIGNS.search(words) or not (_ENGLISH.search(words) or _SELECT_ALL.match(head)))


def is_sql(text: str) -> bool:
    """Tell whether text is SQL, even with its SELECT misspelt."""
    return starts_sql(text) or _is_misspelt_sql(text)


def is_plain(text: str) -> bool:
    """Tell whether text that should be SQL is evidently a request in words. In doubt, it is SQL."""
    head = text.lstrip()[:_GLANCE]
    if not head[:1].isalpha() or starts_sql(text):
        return False
    if _SELECT_ALL.match(head) or not head[0].isascii():
        return True
    if _is_misspelt_sql(head):
        return False
    words = _QUOTED.sub("0", head)
    if _ENGLISH.search(words) or words.rstrip().endswith("?"):
        return True
    if _REQUEST.match(words) and not words.isupper():
        return len(words.split()) > 1 and "*" not in words
    return len(words.split()) > 2 and not _SQL_CLAUSES.search(words) and "(" not in words


def holds_no_sql(text: str) -> bool:
    """Tell whether text is nothing, words or a mere value, as opposed to SQL that may be broken."""
    if is_sql(text):
        return False
    return is_plain(text) or not re.search(r"\b(?:(?i:select)|FROM|WHERE)\b|\w\(", text[:_GLANCE])


def find_end(text: str, start: int, stop: str) -> tuple[int, int]:
    """Find the span of the first `stop` outside strings and comments, or else the text's end.

    `stop` is a verbose pattern that starts with punctuation or a newline.
    """
    for match in _scanner(stop).finditer(text, start):
        if match["stop"] is None:
            continue
        if match["stop"].startswith("\n") and _goes_on(text, start, match.start()):
            continue
        if match["stop"] != ";":
            return match.span()
        # A second statement stays, so that the agent is told that it sent two.
        if not starts_sql(text, match.end(), glance=True):
            return match.end(), match.end()
    return len(text), len(text)


def _is_misspelt_sql(text: str) -> bool:
    first, *rest = text[:_GLANCE].lower().split(maxsplit=1) or [""]
    close = len(first) < 9 and 0.8 <= SequenceMatcher(None, first, "select").ratio() < 1
    return close and bool(rest) and not _ENGLISH.search(_QUOTED.sub("0", text[:_GLANCE]))


@cache
def _scanner(stop: str) -> re.Pattern[str]:
    comment = rf"--(?>(?:(?!</(?:sql|solution|answer)>|(?:{_MARKUP})[ \t\r]*+(?:\n|\Z))[^\n])*)"
    # Every alternative starts with one of these marks, and testing that first is much faster.
    marks = r"""(?=[-`~<;*.:!'"\[/\n}$])"""
    pattern = rf"{marks} (?: (?P<stop>{stop}) | {_LITERALS} | {comment} )"
    return re.compile(pattern, re.VERBOSE | re.DOTALL)


def _goes_on(text: str, start: int, end: int) -> bool:
    """Tell whether SQL cannot end here, so that the next line is SQL even if it reads as prose."""
    line = text[max(start, end - _GLANCE) : end].rpartition("\n")[2]
    return "--" not in line and _UNFINISHED.search(line) is not None
