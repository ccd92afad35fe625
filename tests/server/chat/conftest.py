from copy import deepcopy

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "system user assistant model: You're; it's SELECT name, count(*) FROM t WHERE n >= 120;\n",
    "name | n\n--- | ---\n'Alton ' | 2024\n\n\n    (3 rows)  \r\n\t\t é 学生 QUERY ANSWER",
]


@pytest.fixture(scope="session")
def smollm2():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture(scope="session")
def train():
    """Train a small byte-level BPE. Its merges cross word breaks, so a wrong break shows."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    def train(pre_tokenizer=None, corpus=CORPUS):
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=1500, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(corpus, trainer)
        backend.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        return backend

    return train


@pytest.fixture(scope="session")
def make_tokenizer(train):
    from transformers import PreTrainedTokenizerFast

    trained = train()

    def make(template=CHATML, controls=("<|im_start|>", "<|im_end|>"), backend=None):
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend or deepcopy(trained),
            bos_token="<s>",
            eos_token="</s>",
            pad_token="<pad>",
            chat_template=template,
        )
        tokenizer.add_tokens(list(controls), special_tokens=True)
        return tokenizer

    return make


@pytest.fixture(scope="session")
def play():
    """Play a conversation of text, and return its messages and tokens."""

    def play(chat, system, user, *turns, final=False):
        segments = [chat.opening(system, user)]
        for n, text in enumerate(turns, start=1):
            if n % 2:
                segments.append(chat.reply_from_text(text))
            else:
                last = final and n == len(turns)
                segments.append(chat.observation(segments[-1], text, final=last))
        if len(turns) % 2:
            segments.append(chat.closing(segments[-1]))
        messages = [{"role": r, "content": c} for s in segments for r, c in s.messages]
        return messages, [token for segment in segments for token in segment.tokens]

    return play
