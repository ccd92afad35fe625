"""Text to token ids and back, where text can never spell a control token.

Added tokens that are not special, such as Qwen3's `<think>`, are control tokens here too, unless
they are only whitespace, or only letters and digits.
"""

import json
import re
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NewType, Protocol

from tokenizers import Tokenizer

Packed = NewType("Packed", bytes)
"""Token ids as the bytes of an `array("i")`: immutable, compact, and joined by one memcpy."""

_NATIVE_UTF32 = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"
_MEMO_BYTES = 8 << 20

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_WORDS = _LLAMA3_WORDS.replace("{1,3}", "")

# Under each of those patterns a word ends after a lone newline between two visible characters,
# and the words on either side do not depend on the other side.
_LINE_BREAK = re.compile(r"\n(?<=[!-~]\n)(?=[!-~])")

# Byte-level vocabularies spell the invisible bytes with the code points from 256 up.
_BYTE_SPELLING = {byte: 256 + n for n, byte in enumerate([*range(33), 127])}


def pack(ids: Iterable[int]) -> Packed:
    return Packed(array("i", ids).tobytes())


def join(parts: Iterable[Packed]) -> Packed:
    return Packed(b"".join(parts))


def unpack(packed: Packed) -> "array[int]":
    return array("i", packed)


class Codec(Protocol):
    """A vocabulary, through which text becomes ids and ids become text."""

    vocab_size: int
    controls: dict[int, str]
    """The tokens that only a template or a model may write, each with its spelling."""

    def encode(self, text: str) -> Packed:
        """Encode text as text: no control token, and no space or BOS put in front."""

    def decode(self, ids: Sequence[int]) -> str: ...


class ByteCodec:
    """Ids 0 to 255 are the bytes of UTF-8, and ChatML's three control tokens follow."""

    END_OF_TEXT = 256

    def __init__(self) -> None:
        self.controls = {256: "<|endoftext|>", 257: "<|im_start|>", 258: "<|im_end|>"}
        self.vocab_size = 256 + len(self.controls)
        self._bytes = [bytes([byte]) for byte in range(256)]
        self._bytes += [spelling.encode() for spelling in self.controls.values()]

    def encode(self, text: str) -> Packed:
        # Latin-1 makes each byte a code point and UTF-32 widens it to an int, all of it in C.
        return Packed(text.encode().decode("latin-1").encode(_NATIVE_UTF32))

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._bytes.__getitem__, ids)).decode(errors="replace")


class Memo(dict[str, Packed]):
    """Remembers what `encode` returned, and starts afresh when that outgrows `max_bytes`.

    A hit is a plain dict lookup, several times cheaper than an LRU's bookkeeping. Threads may
    share it: a race at worst encodes a text twice.
    """

    _ENTRY_OVERHEAD = 80  # A bytes object's header and a dict's slot.

    def __init__(self, encode: Callable[[str], Packed], max_bytes: int) -> None:
        self._encode = encode
        self._max_bytes = max_bytes
        self._bytes = 0

    def __missing__(self, text: str) -> Packed:
        packed = self._encode(text)
        size = sys.getsizeof(text) + len(packed) + self._ENTRY_OVERHEAD
        if size * 16 <= self._max_bytes:  # One huge text must not push out all the others.
            if self._bytes + size > self._max_bytes:
                self.clear()
                self._bytes = 0
            self._bytes += size
            self[text] = packed
        return packed


class BackendCodec:
    """A fast tokenizer's codec, which caches texts, and lines and words where that changes no id.

    `benchmarks/tokens.py` measures the gain. It never uses the backend's batch methods: they
    start a thread pool, which a later fork breaks.
    """

    def __init__(self, backend: Tokenizer) -> None:
        config = json.loads(backend.to_str())
        added = config["added_tokens"]
        for token in added:
            # A few vocabularies add indentation or ordinary words, and those are text.
            is_text = token["content"].isspace() or token["content"].isalnum()
            token["special"] = token["special"] or not is_text
        self.controls = {token["id"]: token["content"] for token in added if token["special"]}

        config.update(truncation=None, padding=None, post_processor=None)
        config["normalizer"] = _without_prefix(config["normalizer"])
        config["pre_tokenizer"] = _without_prefix(config["pre_tokenizer"])
        if "dropout" in config["model"]:
            config["model"]["dropout"] = None
        self._backend = Tokenizer.from_str(json.dumps(config))
        self._backend.encode_special_tokens = True
        self._model = self._backend.model
        self.vocab_size: int = max(self._backend.get_vocab().values(), default=-1) + 1

        self._word_pattern = _ascii_word_pattern(config)
        self._words = Memo(self._encode_word, _MEMO_BYTES)
        self._lines = Memo(self._encode_line, _MEMO_BYTES)
        self._texts = Memo(self._encode_text, _MEMO_BYTES)

    def __reduce__(self) -> tuple[type["BackendCodec"], tuple[Tokenizer]]:
        # A pickled backend forgets `encode_special_tokens`, so a copy is set up afresh.
        return BackendCodec, (self._backend,)

    def encode(self, text: str) -> Packed:
        return self._texts[text]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def _encode_text(self, text: str) -> Packed:
        if self._word_pattern is None:
            return self._encode_whole(text)
        *lines, last = _LINE_BREAK.split(text)
        return join([*(self._lines[line + "\n"] for line in lines), self._lines[last]])

    def _encode_line(self, line: str) -> Packed:
        # Beyond ASCII, Python and the backend could disagree on what a letter is.
        if self._word_pattern is None or not line.isascii():
            return self._encode_whole(line)
        return join(map(self._words.__getitem__, self._word_pattern.findall(line)))

    def _encode_word(self, word: str) -> Packed:
        tokens = self._model.tokenize(word.translate(_BYTE_SPELLING))
        return self._as_text([token.id for token in tokens])

    def _encode_whole(self, text: str) -> Packed:
        return self._as_text(self._backend.encode(text, add_special_tokens=False).ids)

    def _as_text(self, ids: list[int]) -> Packed:
        """Spell out control tokens that the model itself reached, as a Unigram model can."""
        if self.controls.keys().isdisjoint(ids):
            return pack(ids)
        return pack([spelt for id_ in ids for spelt in self._spell(id_)])

    def _spell(self, id_: int) -> list[int]:
        if id_ not in self.controls:
            return [id_]
        return [token.id for char in self.controls[id_] for token in self._model.tokenize(char)]


def _without_prefix(stage: Any) -> Any:
    """Take from a normalizer's or pre-tokenizer's JSON the space that it puts before a text.

    The text that we encode is always in the middle of a transcript.
    The template's probe finds where a space is due.
    """
    match stage:
        case {"type": "Prepend"}:
            return None
        case {"type": "Metaspace"}:
            return stage | {"prepend_scheme": "never"}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return stage | {"add_prefix_space": False}
        case {"type": "Sequence"}:
            key = "normalizers" if "normalizers" in stage else "pretokenizers"
            return stage | {key: [part for part in map(_without_prefix, stage[key]) if part]}
    return stage


def _ascii_word_pattern(config: Any) -> re.Pattern[str] | None:
    """Return the pattern by which the backend cuts ASCII into words, if it is a known one."""
    if config["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return None
    if not all(token["special"] for token in config["added_tokens"]):
        return None
    match config["pre_tokenizer"]:
        case {"type": "ByteLevel", "use_regex": True}:
            pattern = _GPT2_WORDS
        case {
            "pretokenizers": [
                {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                {"type": "ByteLevel", "use_regex": False},
            ]
        } if pattern in (_LLAMA3_WORDS, _QWEN2_WORDS):
            pass
        case _:
            return None
    pattern = pattern.replace(r"\p{L}\p{N}", "A-Za-z0-9")
    return re.compile(pattern.replace(r"\p{L}", "[A-Za-z]").replace(r"\p{N}", "[0-9]"), re.ASCII)
