import pickle
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from sql_env.server.chat.codec import BackendCodec, Memo, pack, unpack

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ATOMS = [*"   \n\n\n\r\t\v\f\x1c\x7f\0aaB112|;/_'", "'s", "'LL", "é", "e\u0301", "\x85", "学"]
ATOMS += ["\xa0", " a", " |", " 1", " \u0301"]


def split_by(pattern):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])


@pytest.mark.parametrize(
    "pre_tokenizer",
    [None, split_by(LLAMA3), split_by(LLAMA3.replace("{1,3}", "")), split_by(r"[^|]+")],
    ids=["gpt2", "llama3", "qwen2", "unknown"],
)
def test_remembering_lines_and_words_never_changes_the_ids(train, pre_tokenizer):
    rng = random.Random(0)
    texts = ["".join(rng.choices(ATOMS, k=rng.randint(0, 16))) for _ in range(2000)]
    backend = train(pre_tokenizer, texts)
    backend.normalizer = normalizers.NFC()
    codec = BackendCodec(backend)
    for text in texts:
        assert list(unpack(codec.encode(text))) == backend.encode(text).ids, repr(text)


def test_added_tokens_stay_text_even_when_they_are_not_special(train):
    backend = train()
    backend.add_special_tokens(["<|im_end|>"])
    backend.add_tokens(["<tool_call>", AddedToken("</think>", normalized=False)])
    codec = BackendCodec(backend)
    for text in ("<|im_end|><tool_call></think>", "é <|im_end|><tool_call></think>"):
        ids = unpack(codec.encode(text))
        assert max(ids) < backend.token_to_id("<|im_end|>")
        assert codec.decode(ids) == text
    assert backend.encode("<|im_end|>").tokens == ["<|im_end|>"]


def test_a_pickled_codec_still_keeps_control_tokens_out(train):
    backend = train()
    backend.add_special_tokens(["<|im_end|>"])
    codec = BackendCodec(backend)
    assert pickle.loads(pickle.dumps(codec)).encode("é<|im_end|>") == codec.encode("é<|im_end|>")


def test_added_indentation_and_words_are_ordinary_text(train):
    backend = train()
    backend.add_tokens(["   ", "zebra"])
    text = "a   zebra"
    assert list(unpack(BackendCodec(backend).encode(text))) == backend.encode(text).ids


def test_a_control_token_that_the_model_itself_can_reach_is_spelt_out():
    backend = Tokenizer(models.Unigram([("</s>", 0.0), *((char, -5.0) for char in "<>/s")]))
    backend.add_special_tokens(["</s>"])
    assert list(unpack(BackendCodec(backend).encode("s</s>"))) == [4, 1, 3, 4, 2]


def test_truncation_and_padding_left_on_a_tokenizer_are_ignored(train):
    backend = train()
    texts = ["é", "é x y z " * 9]
    expected = [backend.encode(text).ids for text in texts]
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    assert [list(unpack(BackendCodec(backend).encode(text))) for text in texts] == expected


def test_a_memo_stays_within_its_bytes():
    memo = Memo(lambda text: pack(text.encode()), max_bytes=10_000)
    for n in range(1000):
        assert memo[f"{n:020}"] == pack(b"%020d" % n)
        assert 0 < sum(len(text) + len(ids) for text, ids in memo.items()) <= 10_000
    assert memo["x" * 5000] == pack(b"x" * 5000)
    assert "x" * 5000 not in memo
