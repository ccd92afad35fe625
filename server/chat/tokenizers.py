"""Loads the built-in tokenizer or a Hugging Face one, once, as a `Chat`."""

import hashlib
import json
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

from sql_env.errors import TokenizerError
from sql_env.server.actions.messages import ChatMessage, Tools, tagged_call
from sql_env.server.actions.table import REWORDED, declarations
from sql_env.server.blocking import fork_safe_lock
from sql_env.server.chat.calls import ToolChat, probe_calls
from sql_env.server.chat.codec import BackendCodec, ByteCodec, Codec, unpack
from sql_env.server.chat.template import Render, Tokenize, probe
from sql_env.server.chat.transcript import Chat
from sql_env.server.engines.registry import ENGINES
from sql_env.vocabulary import TASK_KINDS

# Some templates print today's date, and an episode must not depend on when it is played.
# transformers passes only data to a template, so its clock is shadowed by a macro.
_TODAY = datetime(2025, 1, 1)
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format | replace('%-d', '1') | replace('%-m', '1')"
    + "".join(f" | replace('%{code}', '{_TODAY:%{code}}')" for code in "YymdbBaAjHIMSpzZ")
    + " }}{% endmacro %}\n"
)
_TOOLS = "\n\nThe tools:\n<tools>\n{}\n</tools>\nCall one in this form:\n{}"
_SPELLING_TEST = "SELECT Name,\n  x_1 FROM t WHERE a <> 'b' | 20"

_loading = fork_safe_lock()
_by_name: dict[str, Chat] = {}
_by_object: WeakKeyDictionary[object, tuple[object, Chat]] = WeakKeyDictionary()


def load_chat(tokenizer: str | Path | object | None) -> Chat:
    """Load the chat format of a Hugging Face name, folder or tokenizer. None is the built-in one.

    Raises `TokenizerError` if the tokenizer does not load or cannot give exact tokens.
    """
    if isinstance(tokenizer, Chat):
        return tokenizer
    with _loading:
        if tokenizer is None:
            return _built_in()
        if isinstance(tokenizer, str | Path):
            return _named(str(tokenizer))
        return _given(tokenizer)


@cache
def _built_in() -> Chat:
    codec = ByteCodec()
    control_ids = {spelling: id_ for id_, spelling in codec.controls.items()}

    def tokenize(text: str) -> list[int]:
        ids: list[int] = []
        for part in re.split(r"(<\|\w+\|>)", text):
            ids += [control_ids[part]] if part in control_ids else unpack(codec.encode(part))
        return ids

    fingerprint = _fingerprint(control_ids, probe(_chatml)[1].opening)
    return _chat("built-in", fingerprint, codec, _chatml, tokenize, [codec.END_OF_TEXT])


def _chatml(messages: list[dict[str, Any]], prompt: bool, tools: Tools | None) -> str:
    texts = [ChatMessage.model_validate(message).text for message in messages]
    if tools:
        texts[0] += _TOOLS.format("\n".join(map(json.dumps, tools)), tagged_call("NAME", {}))
    turns = "".join(
        f"<|im_start|>{message['role']}\n{text}<|im_end|>\n"
        for message, text in zip(messages, texts, strict=True)
    )
    return turns + "<|im_start|>assistant\n" if prompt else turns


def _chat(
    name: str,
    fingerprint: str,
    codec: Codec,
    render: Render,
    tokenize: Tokenize,
    end_tokens: Collection[int],
) -> Chat:
    """Make a `Chat` with every set of tools, while transformers is there to render the template."""
    chat = Chat(name, fingerprint, codec, probe(render)[1], tokenize, end_tokens)
    engines = [engine.name for engine in ENGINES.values()]
    for toolset in product(engines, (False, True), TASK_KINDS):
        if toolset[2] != "question" and toolset[2] not in REWORDED:
            chat.tool_chats[toolset] = chat.tool_chats[*toolset[:2], "question"]
            continue
        try:
            prober, template = probe(render, declarations(*toolset))
            calls = probe_calls(prober, template, codec.controls.values())
            chat.tool_chats[toolset] = ToolChat(chat, codec, template, calls, tokenize)
        except TokenizerError as error:
            chat.tool_chats[toolset] = str(error)
    return chat


def _named(name: str) -> Chat:
    if name not in _by_name:
        source = os.path.expanduser(name)
        if (os.path.isabs(source) or source.startswith(".")) and not os.path.isdir(source):
            raise TokenizerError(f"Cannot load the tokenizer {name!r}: there is no such folder.")
        _by_name[name] = _load(source) if "transformers" in sys.modules else _load_in_child(source)
    return _by_name[name]


def _load(name: str) -> Chat:
    from transformers import AutoTokenizer  # Seconds to import, so only when it is needed.

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, the disk and each file format raise their own.
        raise TokenizerError(f"Cannot load the tokenizer {name!r}: {error}") from error
    return _adapt(tokenizer, name)


def _load_in_child(name: str) -> Chat:
    """Build the `Chat` in a child, since transformers and torch would hold over 600 MB here."""
    with TemporaryDirectory() as folder:
        outcome = Path(folder, "chat.pickle")
        code = f"import sys, {__name__} as module; module._save(*sys.argv[1:])"
        child = subprocess.run(
            [sys.executable, "-P", "-c", code, name, outcome],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if child.returncode:
            last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = last_words or f"the loader exited with status {child.returncode}"
            raise TokenizerError(f"Cannot load the tokenizer {name!r}: {cause}")
        loaded: Chat | TokenizerError = pickle.loads(outcome.read_bytes())
    if isinstance(loaded, TokenizerError):
        raise loaded
    return loaded


def _save(name: str, path: str) -> None:
    # transformers takes seconds longer to import if it finds torch, which no tokenizer needs.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        Path(path).write_bytes(pickle.dumps(_load(name)))
    except TokenizerError as error:
        Path(path).write_bytes(pickle.dumps(error))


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
    def render(messages: list[dict[str, Any]], prompt: bool, tools: Tools | None) -> str:
        text: str = tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=_FIXED_CLOCK + tokenizer.get_chat_template(tools=tools),
            add_generation_prompt=prompt,
            tokenize=False,
        )
        return text

    def tokenize(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    try:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TokenizerError("it is not a fast tokenizer")
        if not tokenizer.chat_template:
            raise TokenizerError("it has no chat template, so it is not a chat model's")
        codec = BackendCodec(tokenizer.backend_tokenizer)
        if (spelt := codec.decode(unpack(codec.encode(_SPELLING_TEST)))) != _SPELLING_TEST:
            raise TokenizerError(f"it does not keep text: {_SPELLING_TEST!r} becomes {spelt!r}")
        fingerprint = _fingerprint(tokenizer.get_vocab(), tokenizer.get_chat_template())
        end_tokens = {tokenizer.eos_token_id, tokenizer.pad_token_id} & codec.controls.keys()
        return _chat(name, fingerprint, codec, render, tokenize, end_tokens)
    except TokenizerError as error:
        raise TokenizerError(f"Cannot use the tokenizer {name!r}: {error}") from error


def _fingerprint(vocabulary: Mapping[str, int], template: str) -> str:
    identity = json.dumps([vocabulary, template], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:16]
