"""Reads a tool call. Whatever wraps it, a call is an action's name and then its arguments.

The arguments are keys and values, in brackets (JSON, Python and their relatives) or in tags.
"""

import json
import re
from collections.abc import Sequence
from xml.sax.saxutils import unescape

from sql_env.server.actions.sql_text import starts_sql
from sql_env.server.actions.table import ACTIONS, Action
from sql_env.server.engines.lexer import code_of
from sql_env.server.files import without_surrogates

ParsedCall = tuple[Action, str]
_Pairs = Sequence[tuple[str, str | None]]
"""Keys and their texts, in order, at any depth. A key that opens brackets has `None`."""

_NAME_KEYS = ("name", "action_type", "action", "tool", "tool_name", "function", "type")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input", "action_input")
_TEXT_KEYS = ("sql", "query", "answer", "table", "table_name", "column", "action_description")
_ASIDE = re.compile(r"th(?:ink|ought)|reason|expla|comment|(?:^|_)id$|^(?:type|role|db|database)")
_SQL_KEY = re.compile(r"sql|query|answer|statement")
_NAME_BREAK = re.compile(r"[\W_]|(?<=[a-z])(?=[A-Z])")
_ONLY_TRIES = frozenset({"check", "test", "try", "validate", "verify"})

_QUOTE = r"""<\|"\|>|<escape>|\"{3}|'{3}|["']"""
_TOKEN = re.compile(
    rf"[\s,]*+(?:(?P<quote>{_QUOTE})|(?P<open>[{{(\[])|(?P<close>[}})\]])|(?P<word>[\w.+-]++))"
)
_ASSIGNS = re.compile(r"\s*+[:=]")
_AFTER_STRING = re.compile(r"\s*+(?:[,:})\]]|\Z)")
_END_OF_CALL = re.compile(r"</\w|<\||```|\n\n|\Z")
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})++|\\[\\/\"'nrt]")
# Brackets with more in them than this hold data, not a call.
_MAX_TOKENS = 500
_MAX_ENCODINGS = 3
_ENCODED = re.compile(r'\s*+("?)\s*+\{')
_ENTITY = re.compile(r"&(?:lt|gt|amp|quot|apos);")

TAGGED_ARGUMENT = r"""
    <[^<>/]{0,20}?(?:parameter|param|argument|arg)(?:=|[ ]name=["']?)(?P<key>\w++)[^<>]{0,40}+>
  | <\w{0,20}?arg_key>(?P<key2>\w++)</\w++>\s*+<\w++>
  | <(?P<key3>sql|query|table|table_name|column)>
"""
_TAGGED_ARGUMENT = re.compile(rf"\s*+(?:{TAGGED_ARGUMENT})", re.VERBOSE)
_ATTRIBUTE = re.compile(
    r"""(?P<key>\w++)=(?P<mark>["'])(?P<value>(?>(?:(?!(?P=mark)).)*)).\s*+/?>""", re.S
)
_END_TAG = re.compile(r"</[^<>]{0,20}?(?:param|arg|function|invoke|tool_call)\w*+>|\Z")


def action_named(name: str) -> Action | None:
    """Find the action that a tool's or a tag's name means, such as `run_sql` or `submitAnswer`."""
    if name.lower() in ACTIONS:
        return ACTIONS[name.lower()]
    words = {word.lower() for word in _NAME_BREAK.split(name[:100])}
    near = [action for action in ACTIONS.values() if words.intersection(action.tool_words)]
    if near and near[-1].ends_episode:
        return ACTIONS["query"] if words & _ONLY_TRIES else near[-1]
    return next(iter(near), None)


def read_call(text: str, start: int, name: str = "") -> tuple[ParsedCall | None, int]:
    """Read the call whose arguments begin at `start`, and where it ends. They may hold `name`."""
    pairs: _Pairs | None
    if attribute := _ATTRIBUTE.match(text, start):
        pairs, end = [(attribute["key"], _from_xml(attribute["value"]))], attribute.end()
    else:
        read = _in_brackets if text.startswith(("{", "("), start) else _in_tags
        pairs, end = read(text, start)
    call = None if pairs is None else _call(name, pairs)
    return (call if call and without_surrogates(call[1]) == call[1] else None), end


def _call(name: str, pairs: _Pairs) -> ParsedCall | None:
    names = (pair for key in _NAME_KEYS for pair in pairs if pair[0] == key and pair[1])
    # An argument may be called `name` too, and come first.
    named = min(names, key=lambda p: (_NAME_KEYS.index(p[0]), " " in str(p[1])), default=None)
    if named and (not name or any(key in _ARGUMENTS_KEYS for key, _ in pairs)):
        name, pairs = str(named[1]), [pair for pair in pairs if pair is not named]
        if starts_sql(name):  # As in the server's own shorthand, {"action": "SELECT ..."}.
            return ACTIONS["query"], name
    name = name or next((key for key, value in pairs if value is None and key in ACTIONS), "")
    texts = _texts(pairs)
    if action := action_named(name):
        likeliest = sorted(texts, key=lambda pair: not _SQL_KEY.search(pair[0]))
        sql = [value for _, value in likeliest if action.parameter == "sql" and starts_sql(value)]
        known = [value for wanted in _TEXT_KEYS for key, value in texts if key == wanted]
        return action, next(iter([*sql, *known, *(value for _, value in texts)]), "")
    # With no tool to go by, a key may say what its value is: {"final_sql": "SELECT ..."}.
    calls = [
        (action, value)
        for key, value in texts
        if (action := action_named(key))
        and (starts_sql(value) or (not name and key in ("sql", *ACTIONS)))
    ]
    return max(calls, key=lambda call: (starts_sql(call[1]), call[0].ends_episode), default=None)


def _texts(pairs: _Pairs, encodings: int = 0) -> list[tuple[str, str]]:
    """Keep the pairs that could be the argument, up to those of a second call."""
    texts: list[tuple[str, str]] = []
    first_argument = None
    for key, value in pairs:
        if key in _ARGUMENTS_KEYS:
            if first_argument is None:
                first_argument = len(texts)
            elif any(name not in _NAME_KEYS for name, _ in texts[first_argument:]):
                break  # Otherwise the arguments are only wrapped once more.
            # OpenAI's API sends them as JSON text, which some servers encode again.
            if value and encodings < _MAX_ENCODINGS and (encoded := _ENCODED.match(value)):
                text = _string(value, encoded.end(1), '"')[0] if encoded[1] else value
                texts += _texts(_in_brackets(text or "", 0)[0] or (), encodings + 1)
                continue
        if value is not None:
            texts.append((key, value))
    return [(key.lower(), value) for key, value in texts if not _ASIDE.search(key.lower())]


def _in_brackets(text: str, position: int) -> tuple[_Pairs | None, int]:
    """Read the pairs in brackets, or None if they are cut off. Only the last `}` may be missing."""
    pairs: list[tuple[str, str | None]] = []
    depth, key, just_closed = 0, "", False
    for _ in range(_MAX_TOKENS):
        token = _TOKEN.match(text, position)
        if token is None:
            return (pairs if just_closed else None), position
        position, just_closed = token.end(), bool(token["close"])
        value: str | None = token["word"]
        if token["quote"]:
            value, position = _string(text, position, token["quote"])
            if value is None:
                break
        if value is not None and (assigns := _ASSIGNS.match(text, position)):
            key, position = value, assigns.end()
            continue
        if token["quote"] or token["open"]:
            pairs.append((key, value))
        key, depth = "", depth + bool(token["open"]) - just_closed
        if not depth:
            return pairs, position
    return None, position


def _string(text: str, start: int, quote: str) -> tuple[str | None, int]:
    if quote.startswith("<"):  # A control token, between two of which nothing is escaped.
        end = text.find(quote, start)
        return (None, len(text)) if end < 0 else (text[start:end], end + len(quote))
    string = re.compile(rf"(?s)((?>(?:\\.|(?!{quote}).)*)){quote}").match(text, start)
    if string is None:
        return None, len(text)
    if not _AFTER_STRING.match(text, string.end()):
        # The model did not escape the quotes in its SQL, so the string ends at the last one.
        end = next(_END_OF_CALL.finditer(text, string.end())).start()
        string = re.compile(rf"(?s)(.*){quote}(?=\s*+[)}}])").match(text, start, end)
        if string is None:
            return None, end
    return _ESCAPE.sub(_unescaped, string[1]), string.end()


def _unescaped(escape: re.Match[str]) -> str:
    return "'" if escape[0] == "\\'" else json.loads(f'"{escape[0]}"')


def _in_tags(text: str, position: int) -> tuple[_Pairs, int]:
    pairs: list[tuple[str, str]] = []
    while len(pairs) < _MAX_TOKENS and (tag := _TAGGED_ARGUMENT.match(text, position)):
        closer = re.compile(rf"</{tag['key3']}>|\Z") if tag["key3"] else _END_TAG
        end = next(closer.finditer(text, tag.end()))
        value = text[tag.end() : end.start()].strip()
        if value.startswith("<![CDATA["):
            value = value.removeprefix("<![CDATA[").removesuffix("]]>")
        else:
            value = _from_xml(value)
        pairs.append((tag["key"] or tag["key2"] or tag["key3"], value))
        position = end.end()
    return pairs, position


def _from_xml(text: str) -> str:
    """Undo XML's escapes if one stands outside SQL's quotes, where it could mean nothing else."""
    is_escaped = "&" in text and _ENTITY.search(code_of(text))
    return unescape(text, {"&quot;": '"', "&apos;": "'"}) if is_escaped else text
