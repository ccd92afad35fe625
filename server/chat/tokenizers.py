"""Loads the built-in tokenizer or a Hugging Face one, once, as a `Chat`."""

import hashlib
import json
import re
import threading
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from sql_env.errors import TokenizerError
from sql_env.server.chat.backend import BackendCodec
from sql_env.server.chat.codec import ByteCodec, unpack
from sql_env.server.chat.template import probe
from sql_env.server.chat.transcript import Chat

# Some templates print today's date, and an episode must not depend on when it is played.
_TODAY = datetime(2025, 1, 1)
_SPELLING_TEST = "SELECT Name,\n  x_1 FROM t WHERE a <> 'b' | 20"

_loading = threading.Lock()
_by_name: dict[str, Chat] = {}
_by_object: WeakKeyDictionary[object, tuple[object, Chat]] = WeakKeyDictionary()


def load_chat(tokenizer: str | Path | object | None) -> Chat:
    """The chat format of a Hugging Face name, folder or tokenizer; `None` is the built-in one.

    Raises `TokenizerError` if the tokenizer does not load or cannot give exact tokens.
    """
    if tokenizer is None:
        return _built_in()
    with _loading:
        if isinstance(tokenizer, str | Path):
            return _named(str(tokenizer))
        return _given(tokenizer)


@cache
def _built_in() -> Chat:
    codec = ByteCodec()
    control_ids = {spelling: id_ for id_, spelling in codec.controls.items()}

    def render(messages: list[dict[str, Any]], prompt: bool) -> str:
        turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
        return turns + "<|im_start|>assistant\n" if prompt else turns

    def tokenize(text: str) -> list[int]:
        ids: list[int] = []
        for part in re.split(r"(<\|\w+\|>)", text):
            ids += [control_ids[part]] if part in control_ids else unpack(codec.encode(part))
        return ids

    template = probe(render)
    fingerprint = _fingerprint(control_ids, template.opening)
    return Chat("built-in", fingerprint, codec, template, tokenize, [codec.END_OF_TEXT])


def _named(name: str) -> Chat:
    if name not in _by_name:
        from transformers import AutoTokenizer  # Seconds to import, so only when it is needed.

        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The hub, the disk and each file format raise their own.
            raise TokenizerError(f"Cannot load the tokenizer {name!r}: {error}") from error
        _by_name[name] = _adapt(tokenizer, name)
    return _by_name[name]


def _given(tokenizer: Any) -> Chat:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TokenizerError(
            "The tokenizer must be a Hugging Face name, a folder or a fast transformers "
            f"tokenizer, not {type(tokenizer).__name__}."
        )
    # Trainers often set a template or add tokens on a tokenizer that is already in use.
    state = (str(tokenizer.chat_template), len(tokenizer.added_tokens_decoder))
    if tokenizer not in _by_object or _by_object[tokenizer][0] != state:
        name = tokenizer.name_or_path or type(tokenizer).__name__
        _by_object[tokenizer] = state, _adapt(tokenizer, name)
    return _by_object[tokenizer][1]


def _adapt(tokenizer: Any, name: str) -> Chat:
    def render(messages: list[dict[str, Any]], prompt: bool) -> str:
        text: str = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=prompt, strftime_now=_TODAY.strftime
        )
        return text

    def tokenize(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    try:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TokenizerError("it is not a fast tokenizer")
        if not tokenizer.chat_template:
            raise TokenizerError("it has no chat template, so it is not a chat model's")
        template = probe(render)
        codec = BackendCodec(tokenizer.backend_tokenizer)
        if (spelt := codec.decode(unpack(codec.encode(_SPELLING_TEST)))) != _SPELLING_TEST:
            raise TokenizerError(f"it does not keep text: {_SPELLING_TEST!r} becomes {spelt!r}")
        fingerprint = _fingerprint(tokenizer.get_vocab(), tokenizer.get_chat_template())
        end_tokens = {tokenizer.eos_token_id, tokenizer.pad_token_id} & codec.controls.keys()
        return Chat(name, fingerprint, codec, template, tokenize, end_tokens)
    except TokenizerError as error:
        raise TokenizerError(f"Cannot use the tokenizer {name!r}: {error}") from error


def _fingerprint(vocabulary: Mapping[str, int], template: str) -> str:
    identity = json.dumps([vocabulary, template], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:16]
