"""Real templates on small trained vocabularies that hold each template's control tokens."""

import re
from datetime import date
from importlib.metadata import distribution

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from sql_env.errors import TokenizerError
from sql_env.server.chat.tokenizers import load_chat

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
    template = re.sub(
        r"strftime_now\(.(.*?).\)",
        lambda call: repr(date(2025, 1, 1).strftime(call[1])),
        tokenizer.chat_template,
    )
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
