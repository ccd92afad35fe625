"""Tells a request in plain language for a table's columns or rows from prose that mentions them."""

import re

from sql_env.server.actions.table import ACTIONS, Command

_MAX_SENTENCE = 400
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|\n")

_WORDS = {name: action.plain_words for name, action in ACTIONS.items() if action.plain_words}
_WANTED = "|".join(_WORDS.values())
_WANTED_BY_ACTION = re.compile("|".join(rf"\b(?P<{n}>{w})\b" for n, w in _WORDS.items()), re.I)
_LEAD = r"(?:(?:ok(?:ay)?|so|now|first|next|then|please|and|also|just|sure|well|quickly)\b[, ]*+)*+"
_PURPOSE = r"(?i:to[ ][^,]{1,80}+,[ ])"
_WISH = r"""(?:
    (?:can|could|may|would|will)[ ](?:you|i|we) | let(?:'s|[ ]me|[ ]us)
  | (?:i|we)(?:'ll|[ ]will|[ ]should|[ ]must|(?:'m|[ ]am)[ ]going[ ]to)
  | (?:i|we)(?:'d|[ ]would|'ll|[ ]will)?[ ](?:like|want|need|have)[ ]to
)"""
_LOOK = r"""(?:(?:start|begin)[ ]by[ ])?
    (?: (?:show|list|display|print|fetch|view|check|inspect|preview|see)(?:ing)?
      | give | get | tell | (?<=to[ ])know | examin(?:e|ing) | explor(?:e|ing)
      | (?:(?:take|have)[ ]a[ ])?(?:look|peek)(?:ing)?[ ]at )"""
# A word that cannot stand between a verb and the thing that it asks for.
_CLAUSE = r"(?:that|if|whether|how|why|where|with|by|number|count|there|you|is|are|has|have)\b"
_THING = rf"(?:(?!{_CLAUSE})[\w'`\"-]++[ ]){{0,6}}? (?:{_WANTED})\b"
_NAME = r"(?:the[ ])?(?:table[ ])?\S++(?:[ ]table)?"
_REQUEST = re.compile(
    rf"""[\W\d_]{{0,8}}?(?<!\d[ ]) (?:{_PURPOSE})? {_LEAD} (?:
        (?:{_WISH}[ ]{_LEAD})? (?:
            {_LOOK} [ ] {_THING}
          | (?:describe|sample|(?:start|begin)[ ]by[ ](?:describing|sampling))\b:?
            (?! [ ](?:to|and|or|command|action|output|result|answer|query)\b
              | , | .*(?::|\b(?:is|are|was|were)\b) ) )
      | (?:i|we)(?:'d|[ ]would)?[ ](?:like|want|need)[ ](?!to\b) {_THING}
      | (?:what|which)(?:'s|[ ]is|[ ]are|[ ]do|[ ]does)?[ ]
        (?!(?:this|it|i|we|the[ ]query)\b) {_THING}
      | how[ ]many[ ](?:rows|columns|tables)\b
      | (?:(?:the|some|a|few|all|first(?:[ ]\d++)?|table|database|sample|example)[ ])*
        (?: (?:{_WANTED}|example[ ]data) (?:[ ](?:of|from|in|for)[ ]{_NAME})?
          | (?!no\b|\d) {_NAME} [ ] (?:schema|columns) )
        (?:,?[ ]please)? [.!?]?\Z
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def is_request(sentence: str) -> bool:
    """Tell whether a sentence starts by asking to see a table's columns or rows."""
    return _REQUEST.match(sentence[:_MAX_SENTENCE].replace("\u2019", "'").strip()) is not None


def request_in(prose: str) -> Command | None:
    """Find the request with which some prose starts or ends, if there is one."""
    first = _SENTENCE_BREAK.split(prose[:_MAX_SENTENCE])[0]
    last = _SENTENCE_BREAK.split(prose[-_MAX_SENTENCE:])[-1]
    for request in filter(is_request, (first, last)):
        sentence = re.sub(f"^{_PURPOSE}", "", request)
        if wanted := _WANTED_BY_ACTION.search(sentence):
            action = ACTIONS[str(wanted.lastgroup)]
            return Command(action.name, sentence, plain=True, form="prose")
    return None
