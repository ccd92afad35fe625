"""Questions made from any PDFs, with no model: each blanks part of a sentence that occurs once.

The answer and its page are then known by construction.
"""

import hashlib
import random
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from long_context_retrieval.dataset.rows import Info, Row
from long_context_retrieval.errors import DatasetError
from long_context_retrieval.rubric.reference import Evidence
from long_context_retrieval.text import sentences, states
from long_context_retrieval.workspace.registry import Document, Registry

T = TypeVar("T")

DEFAULT_COUNT = 60
BLANK = "____"
_SUM_QUESTION = "These sentences come from two papers. What is the sum of the two missing numbers?"

# One sentence of prose. Formulas, code and tables rarely survive extraction as they looked.
_PROSE_CHARACTER = r"(?:[A-Za-z0-9 ,;:()\[\]/%'\u2018\u2019\u201c\u201d-]|\.(?=\d))"
_PROSE = re.compile(rf"[A-Z][a-z]*,? {_PROSE_CHARACTER}{{60,280}}(?<! [A-Z])\.")
_MIN_LOWERCASE_SHARE = 0.6
# Each follows a lowercase word, which rules out headings, "Table 3" and the start of a name.
_AFTER_A_WORD = r"\b(?!(?:page|line|figure|table|section|chapter|equation)s? )[a-z]{2,} "
# And each comes before one, which rules out the number that opens a footnote.
_BEFORE_A_WORD = r"(?=[,;]? [a-z]|\.$)"
_NUMBER = re.compile(rf"{_AFTER_A_WORD}(\d+\.\d+|\d{{1,3}}(?:,\d{{3}})+|[1-9]\d+){_BEFORE_A_WORD}")
_NAME = re.compile(rf"{_AFTER_A_WORD}([A-Z][A-Za-z0-9]{{3,}}){_BEFORE_A_WORD}")


@dataclass(frozen=True)
class _Blank:
    title: str
    evidence: Evidence
    masked: str
    answer: str


def generate_questions(registry: Registry, count: int = DEFAULT_COUNT, seed: int = 0) -> list[Row]:
    """Up to `count` questions, spread over the kinds and the documents. A shorter list from the
    same seed is the start of a longer one, and no sentence is used twice."""
    writer = _QuestionWriter(registry, random.Random(seed))
    # Sums choose first, because they are the hardest kind to find sentences for.
    kinds = [writer.sums(), writer.singles("number", _NUMBER), writer.singles("name", _NAME)]
    if rows := list(islice(_in_turn(kinds), count)):
        return rows
    raise DatasetError(
        "no question could be made: the PDFs have no English sentence with a number or a name "
        "in it. Supply questions with dataset_path"
    )


class _QuestionWriter:
    def __init__(self, registry: Registry, shuffler: random.Random) -> None:
        self._registry = registry
        self._shuffler = shuffler
        documents = registry.documents()
        self._sha256 = {document.document_id: document.sha256 for document in documents}
        self._documents = list({doc.sha256: doc for doc in reversed(documents)}.values())
        self._used: set[Evidence] = set()

    def singles(self, kind: str, pattern: re.Pattern[str]) -> Iterator[Row]:
        for blank in self._blanks(pattern):
            question = f'Which {kind} fills the blank in this sentence from "{blank.title}"?'
            yield self._row(kind, question, blank.answer, [blank])

    def sums(self) -> Iterator[Row]:
        if len(self._documents) < 2:
            return
        waiting: list[_Blank] = []  # All from one document, or two of them would have paired.
        for blank in (each for each in self._blanks(_NUMBER) if "." not in each.answer):
            waiting = [each for each in waiting if each.evidence not in self._used]
            if not waiting or waiting[-1].evidence.path == blank.evidence.path:
                waiting.append(blank)
                continue
            pair = [waiting.pop(), blank]
            total = str(sum(int(each.answer.replace(",", "")) for each in pair))
            if not any(states(each.masked, total) for each in pair):
                yield self._row("cross-paper", _SUM_QUESTION, total, pair)

    def _row(self, kind: str, question: str, answer: str, blanks: list[_Blank]) -> Row:
        evidence = tuple(blank.evidence for blank in blanks)
        self._used.update(evidence)
        prompt = "\n".join([question, *(f"> {blank.masked}" for blank in blanks)])
        key = f"{kind}-{hashlib.sha256(prompt.encode()).hexdigest()[:10]}"
        return Row(id=key, prompt=prompt, answer=answer, info=Info(kind=kind, evidence=evidence))

    def _blanks(self, pattern: re.Pattern[str]) -> Iterator[_Blank]:
        streams = [self._blanks_in(doc, pattern) for doc in self._shuffled(self._documents)]
        return (blank for blank in _in_turn(streams) if blank.evidence not in self._used)

    def _blanks_in(self, document: Document, pattern: re.Pattern[str]) -> Iterator[_Blank]:
        for page in self._shuffled(range(1, document.page_count + 1)):
            # The first "sentence" of a page carries its heading, or began on the page before.
            for sentence in sentences(self._registry.page_text(document, page) or "")[1:]:
                if not _is_prose(sentence) or (match := pattern.search(sentence)) is None:
                    continue
                before, after = sentence[: match.start(1)], sentence[match.end(1) :]
                if states(f"{document.title} {before} {after}", match[1]):
                    continue
                if self._occurs_once(max(before, after, key=len), document, page):
                    evidence = Evidence(path=document.path, page=page, excerpt=sentence)
                    yield _Blank(document.title, evidence, f"{before}{BLANK}{after}", match[1])

    def _occurs_once(self, context: str, document: Document, page: int) -> bool:
        """Otherwise another sentence might fill the blank differently, or be cited as fairly."""
        places = {(self._sha256[key], at) for key, at in self._registry.pages_with(context)}
        text = " ".join((self._registry.page_text(document, page) or "").split())
        return places == {(document.sha256, page)} and text.count(context) == 1

    def _shuffled(self, items: Sequence[T]) -> list[T]:
        return self._shuffler.sample(items, len(items))


def _is_prose(sentence: str) -> bool:
    if not _PROSE.fullmatch(sentence):
        return False
    return sum(map(str.islower, sentence)) >= _MIN_LOWERCASE_SHARE * len(sentence)


def _in_turn(streams: Sequence[Iterator[T]]) -> Iterator[T]:
    waiting = deque(streams)
    while waiting:
        stream = waiting.popleft()
        for item in islice(stream, 1):
            waiting.append(stream)
            yield item
