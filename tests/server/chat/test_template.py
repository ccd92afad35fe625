"""Real templates on small trained vocabularies that hold each template's control tokens."""

import re
from datetime import date
from importlib.metadata import distribution

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from sql_env import SQLAction, SQLEnvironment
from sql_env.errors import TokenizerError, UsageError
from sql_env.server.actions.messages import Call, call_message, result_message
from sql_env.server.actions.reading import as_reply, with_tool_calls
from sql_env.server.actions.table import Command
from sql_env.server.chat.tokenizers import load_chat
from sql_env.vocabulary import BUILT_IN_STYLES

pytestmark = pytest.mark.full

CONTROL = re.compile(
    r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
    r"|</?(?:think|system|user|assistant)>|<(?:start|end)_of_\w+>"
)
TURNS = ["Be brief.", "How many?", "QUERY SELECT 1", "n\n1", "ANSWER SELECT 2", "Correct."]


@pytest.fixture(scope="module")
def bundled(make_tokenizer):
    folder = distribution("trl").locate_file("trl/chat_templates")
    templates = {path.stem: path.read_text("utf-8") for path in sorted(folder.glob("*.jinja"))}
    return {
        name: make_tokenizer(template, sorted(set(CONTROL.findall(template))))
        for name, template in templates.items()
    }


def render(tokenizer, messages, prompt):
    """The template's own text, with the messages in the first shape that it keeps whole."""
    system, user, *rest = messages
    merged = [{"role": "user", "content": f"{system['content']}\n\n{user['content']}"}, *rest]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    template = fixed_clock(tokenizer)
    for shape in (messages, merged, parts):
        try:
            text = tokenizer.apply_chat_template(
                shape,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=template,
            )
        except Exception:
            continue
        if all(message["content"].strip() in text for message in messages):
            return text
    raise AssertionError("the template takes no shape of messages")


def test_every_template_bundled_with_trl_opens_and_continues_as_it_would_itself(bundled, play):
    assert len(bundled) >= 16
    for name, tokenizer in bundled.items():
        chat = load_chat(tokenizer)
        messages, tokens = play(chat, " Be brief. ", " How many?\n")
        opening = render(tokenizer, messages, prompt=True)
        assert tokens == tokenizer.encode(opening, add_special_tokens=False), name
        for length, final in [(4, False), (6, False), (6, True), (5, True)]:
            messages, tokens = play(chat, *TURNS[:length], final=final)
            last_reply = TURNS[2] if length == 4 else TURNS[4]
            expected = render(tokenizer, messages, prompt=not final).partition(last_reply)[2]
            expected = tokenizer.encode(expected, add_special_tokens=False)
            assert tokens[len(tokens) - len(expected) :] == expected, name
            assert chat.decode(tokens[: len(tokens) - len(expected)]).endswith(last_reply), name


@pytest.mark.parametrize(
    ("name", "sampled", "continuation"),
    [
        ("qwen3", "<|im_end|>", "\n<|im_start|>user\nok"),
        ("gemma", "<end_of_turn>", "\n<start_of_turn>user\nok"),
        ("gemma", "</s>", "<end_of_turn>\n<start_of_turn>user\nok"),
        ("phi3", "<|end|>", "\n<|user|>\nok"),
        ("phi3", "<|end|>\n</s>", "<|user|>\nok"),
        ("glm4moe", "<|user|>", "\nok"),
        ("glm4moe", "", "<|user|>\nok"),
        ("gptoss", "<|return|>", "<|start|>user<|message|>ok"),
        ("cohere2", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", "<|START_OF_TURN_TOKEN|><|USER_"),
        ("llama3", "<|eot_id|><pad><pad>", "<|start_header_id|>user"),
    ],
)
def test_each_familys_closer_is_recognised(bundled, name, sampled, continuation):
    chat = load_chat(bundled[name])
    reply = chat.reply_from_tokens(bundled[name].encode(f"hi{sampled}"))
    assert reply.messages == (("assistant", "hi"),)
    assert chat.decode(chat.observation(reply, "ok", final=False).tokens).startswith(continuation)


def test_reasoning_stays_in_the_transcript_though_the_template_would_drop_it(bundled, play):
    chat = load_chat(bundled["qwen3"])
    messages, tokens = play(chat, "s", "u", "<think>hmm</think>DESCRIBE t", "ok")
    assert "hmm" in chat.decode(tokens)
    assert "hmm" not in bundled["qwen3"].apply_chat_template(messages, tokenize=False)


def test_a_prefilled_think_block_is_noticed(bundled):
    opens = {name for name in bundled if load_chat(bundled[name]).opens_thinking}
    assert {"deepseek_r1_distill", "qwen3_5_think"} <= opens
    assert not {"qwen3", "qwen3_5_nothink", "llama3"} & opens


def test_a_variable_set_before_the_template_takes_effect(bundled, make_tokenizer):
    template = "{% set enable_thinking = false %}" + bundled["qwen3"].chat_template
    chat = load_chat(make_tokenizer(template))
    assert chat.decode(chat.opening("s", "u").tokens).endswith("<think>\n\n</think>\n\n")


def test_a_text_reply_gets_the_channel_header_that_a_model_would_sample(bundled):
    chat = load_chat(bundled["gptoss"])
    reply = chat.reply_from_text("hi")
    assert chat.decode(reply.tokens) == "<|channel|>final<|message|>hi"
    own = [token for token, bit in zip(reply.tokens, reply.loss_mask, strict=True) if bit]
    assert chat.decode(own) == "hi"


def test_the_date_in_a_template_is_fixed(bundled):
    chat = load_chat(bundled["llama3_2"])
    assert "Today Date: 01 Jan 2025" in chat.decode(chat.opening("s", "u").tokens)


@pytest.mark.parametrize("scheme", ["first", "always", "normalizer"])
@pytest.mark.parametrize("rstrip", [False, True])
def test_sentencepiece_gets_one_bos_and_spaces_only_where_it_puts_them_itself(
    bundled, make_tokenizer, play, scheme, rstrip
):
    from tokenizers.processors import TemplateProcessing

    pieces = ["▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    if scheme == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    names = ["<|system|>", "<|user|>", "<|end|>", "<|assistant|>"]
    controls = [AddedToken(name, rstrip=rstrip, normalized=False, special=True) for name in names]
    tokenizer = make_tokenizer("<s>" + bundled["phi3"].chat_template, controls, backend)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    chat = load_chat(tokenizer)
    messages, tokens = play(chat, *TURNS)
    assert tokens.count(tokenizer.bos_token_id) == 1
    assert tokens == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert chat.pieces(chat.reply_from_text("a b").tokens)[-3:] == ["a", " ", "b"]


def each_message(body):
    return f"{{% for m in messages %}}{body}{{% endfor %}}"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "no chat template"),
        ("{% if %}", "template fails"),
        ("{{ raise_exception('tools only') }}", "tools only"),
        ("{{ messages[-1].content }}</s>", "drops or repeats the assistant's reply"),
        (each_message("{{ m.content }}"), "whose turn"),
        (each_message("Round {{ loop.index }}: {{ m.content }}</s>"), "each turn differently"),
        (each_message("{{ m.content | tojson }}</s>"), "rewrites the text"),
    ],
)
def test_a_template_that_cannot_work_is_refused_with_the_reason(make_tokenizer, template, reason):
    with pytest.raises(TokenizerError, match=reason):
        load_chat(make_tokenizer(template))


AWKWARD_SQL = "SELECT 'é', \"b\" AS \"<c>\",\n  '\\d' FROM orders LIMIT 1"


def fixed_clock(tokenizer):
    return re.sub(
        r"strftime_now\(.(.*?).\)",
        lambda call: repr(date(2025, 1, 1).strftime(call[1])),
        tokenizer.chat_template,
    )


def test_every_template_with_tools_declares_calls_and_answers_as_it_would_itself(bundled):
    played = set()
    for name, tokenizer in bundled.items():
        env = SQLEnvironment(tokenizer=tokenizer, return_tensors=None)
        try:
            first = env.reset(task_id=1, mode="exam", style="tools", format_penalty=1)
        except UsageError as error:
            assert "chat template" in str(error), name
            continue
        played.add(name)

        def templated(messages, tokenizer=tokenizer, tools=first.tools):
            shape = {"chat_template": fixed_clock(tokenizer), "add_generation_prompt": True}
            return tokenizer.apply_chat_template(messages, tools, return_dict=False, **shape)

        assert first.tokens == templated(first.messages), name
        seen = env.step(SQLAction(action_type="query", action_description=AWKWARD_SQL))
        call = Call("query", "sql", AWKWARD_SQL)
        result = result_message(seen.messages[-1]["content"], call, 0)
        expected = templated([*first.messages, call_message("", call, 0, json_text=False), result])
        if expected[: len(first.tokens)] == first.tokens:
            assert seen.tokens == expected, name
        else:
            # The prompt's last newlines split otherwise before a call, or the template takes its
            # own <think> out of the history. The transcript only grows.
            same_text = tokenizer.decode(seen.tokens) == tokenizer.decode(expected)
            assert same_text or re.search("think|thought", tokenizer.decode(first.tokens[-12:]))
            tail = len(seen.tokens) - len(first.tokens) - 1
            assert seen.tokens[-tail:] == expected[-tail:], name

        # A model that samples that call, and its closer, gets the same transcript.
        own = sum(seen.loss_mask)
        sampled = seen.tokens[len(first.tokens) :][: own + 1]
        env.reset(task_id=1, mode="exam", style="tools")
        if sampled[-1] in load_chat(tokenizer).stop_tokens:
            again = env.step(SQLAction(tokens=sampled))
            assert (again.tokens, again.messages) == (seen.tokens, seen.messages), name
        else:
            assert name.startswith("laguna"), name
    assert {"qwen3", "qwen3_coder", "llama3_1", "gptoss", "gemma4", "glm4moe"} <= played


@pytest.mark.parametrize("style", BUILT_IN_STYLES)
@pytest.mark.parametrize("template", ["own", "qwen2_5"])
def test_each_styles_tokens_are_the_templates_own_in_a_real_vocabulary(
    tokenizer, bundled, template, style
):
    if template != "own":
        tokenizer.chat_template = bundled[template].chat_template
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    env = SQLEnvironment(tokenizer=tokenizer, return_tensors=None)
    options = {"task_id": 1, "mode": "exam", "style": style, "schema": "ddl", "example_values": 2}
    if (template, style) == ("own", "tools"):
        with pytest.raises(UsageError, match="does not declare tools"):
            env.reset(**options)
        return
    seen = env.reset(**options)
    commands = [
        Command("query", AWKWARD_SQL),
        Command("sample", "x"),
        Command("answer", "SELECT 1"),
    ]
    replies = ["I will look.\n" + as_reply(command, style) for command in commands]
    for reply in [replies[0], "Hm.", *replies[1:]][: seen.steps_left]:
        before, seen = seen, env.step(reply)
        assert seen.tokens[: len(before.tokens)] == before.tokens
        for messages in (seen.messages, with_tool_calls(seen.messages, json_text=False)):
            assert seen.tokens == tokenizer.apply_chat_template(
                messages, seen.tools, add_generation_prompt=not seen.done, return_dict=False
            )
    assert seen.done


def test_a_draft_in_reasoning_that_the_template_opened_runs_neither_as_text_nor_as_tokens(bundled):
    tokenizer, draft = bundled["qwen3_5_think"], "I would write\nANSWER SELECT 1\nbut wait"
    env = SQLEnvironment(tokenizer=tokenizer, return_tensors=None)
    env.reset(task_id=1)
    for action in (draft, SQLAction(tokens=tokenizer.encode(draft))):
        assert env.step(action).error.kind == "no_action"
    assert env.step("ANSWER SELECT 1").stop_reason == "answered"
