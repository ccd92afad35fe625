import asyncio
import json
from dataclasses import replace
from importlib.metadata import distribution

import pytest

from sql_env.agents.generation import Completion
from sql_env.agents.local_model import LocalChat
from sql_env.errors import UsageError
from sql_env.server.actions.table import declarations

pytestmark = pytest.mark.full

CHATS = [[{"role": "user", "content": text}] for text in ("Say hello.", "What is 2 + 2? Be brief.")]


@pytest.fixture(scope="module")
def chat():
    return LocalChat.load("HuggingFaceTB/SmolLM2-135M-Instruct", temperature=0, max_new_tokens=4)


def test_chats_that_wait_together_share_a_batch_and_keep_their_own_replies(chat, monkeypatch):
    generate, sizes = chat._generate, []
    monkeypatch.setattr(chat, "_generate", lambda rows: sizes.append(len(rows)) or generate(rows))

    async def ask():
        return [await chat.complete(c) for c in CHATS], await asyncio.gather(
            *map(chat.complete, CHATS)
        )

    alone, together = asyncio.run(ask())
    assert sizes == [1, 1, 2]
    assert alone == together
    assert alone[0] != alone[1]


def test_running_out_of_tokens_or_context_is_told_apart(chat):
    long = asyncio.run(chat.complete([{"role": "user", "content": "word " * 9000}]))
    assert (long.text, long.cut_short) == ("", "out_of_context")
    cut = asyncio.run(chat.complete(CHATS[0]))
    assert (cut.cut_short, cut.usage.completion_tokens) == ("out_of_tokens", 4)


def test_a_seed_fixes_a_reply_whoever_else_waits_and_top_p_narrows_it(chat):
    def ask(*seeds, top_p=None):
        hot = LocalChat(replace(chat._sampler, temperature=2.0, top_p=top_p), {})

        async def together():
            return await asyncio.gather(*(hot.complete(CHATS[0], seed=seed) for seed in seeds))

        return [reply.text for reply in asyncio.run(together())]

    first, second = ask(1, 2)
    assert first != second
    assert ask(2) == [second]
    assert ask(1, top_p=1e-6) == [asyncio.run(chat.complete(CHATS[0])).text]


@pytest.mark.parametrize(
    ("rest", "end", "text", "cut_short"),
    [
        (
            "<|end|><|start|>assistant<|channel|>final<|message|>ANSWER SELECT 1",
            1,
            "ANSWER SELECT 1",
            None,
        ),
        ("", 0, "", "out_of_tokens"),
    ],
)
def test_gpt_oss_s_channels_stay_apart(chat, tokenizer, monkeypatch, rest, end, text, cut_short):
    marks = [f"<|{name}|>" for name in ("channel", "message", "start", "end")]
    tokenizer.add_tokens(marks, special_tokens=True)
    ids = tokenizer.encode(f"<|channel|>analysis<|message|>Try SELECT 2{rest}")
    ids += [tokenizer.eos_token_id] * end
    oss = LocalChat(replace(chat._sampler, tokenizer=tokenizer, max_new_tokens=len(ids)), {})
    monkeypatch.setattr(oss, "_generate", lambda _: [Completion(ids, [])])
    reply = asyncio.run(oss.complete(CHATS[0]))
    assert (reply.text, reply.cut_short) == (text, cut_short)


def test_variables_reach_the_chat_template(chat, monkeypatch):
    monkeypatch.setattr(chat._tokenizer, "chat_template", "Thinking: {{ enable_thinking }}")
    quiet = LocalChat(chat._sampler, {"enable_thinking": False})
    assert chat._tokenizer.decode(quiet._prompt(CHATS[0], None)) == "Thinking: False"


def test_a_folder_with_no_model_is_named(tmp_path):
    with pytest.raises(UsageError, match="cannot be loaded"):
        LocalChat.load(str(tmp_path), temperature=0, max_new_tokens=1)


def test_tools_are_declared_through_the_template_or_refused(chat, monkeypatch):
    tools = declarations("SQLite", search=False)
    with pytest.raises(UsageError, match="does not declare tools"):
        asyncio.run(chat.complete(CHATS[0], tools))

    template = distribution("trl").locate_file("trl/chat_templates/qwen2_5.jinja").read_text()
    monkeypatch.setattr(chat._tokenizer, "chat_template", template)
    generate, prompts = chat._generate, []
    monkeypatch.setattr(chat, "_generate", lambda rows: prompts.extend(rows) or generate(rows))
    assert asyncio.run(chat.complete(CHATS[0], tools)).text
    assert json.dumps(tools[-1]) in chat._tokenizer.decode(prompts[0].prompt)
