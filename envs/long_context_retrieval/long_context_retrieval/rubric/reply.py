"""The final reply, parsed."""

import json
import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from long_context_retrieval.errors import RetrievalError, explain

MAX_REPLY_CHARACTERS = 50_000
_OBJECT_START = re.compile(r'\{\s*"')


class MalformedReply(RetrievalError):
    """The reply is not an answer, for the reason given."""


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a page number")
    return value


class Citation(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    document_id: str
    path: str
    page: Annotated[int, BeforeValidator(_refuse_bool)]
    excerpt: str


class Reply(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    answer: str
    citations: list[Citation]


def parse_reply(text: str) -> Reply:
    """The one JSON object in `text`. Reasoning, prose and a code fence around it are ignored."""
    text = text.rpartition("</think>")[2]
    if not text.strip():
        raise MalformedReply("there is no final reply")
    if len(text) > MAX_REPLY_CHARACTERS:
        raise MalformedReply(f"the reply is longer than {MAX_REPLY_CHARACTERS:,} characters")
    if (start := _OBJECT_START.search(text)) is None:
        raise MalformedReply("the reply holds no JSON object")
    # Not strict: an excerpt copied from a page often keeps its line breaks.
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)
    try:
        value, end = decoder.raw_decode(text, start.start())
        json.dumps(value, ensure_ascii=False).encode()  # A lone surrogate is not text.
    except (ValueError, RecursionError) as error:
        raise MalformedReply(f"the reply is not valid JSON: {error}") from None
    if _OBJECT_START.search(text, end):
        raise MalformedReply("the reply holds more than one JSON object")
    try:
        return Reply.model_validate(value)
    except ValidationError as error:
        raise MalformedReply(explain(error)) from None


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return result
