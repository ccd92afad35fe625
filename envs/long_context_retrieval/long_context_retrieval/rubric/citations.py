"""Is a citation's excerpt really on its page, and does it support the answer?"""

import posixpath
from dataclasses import dataclass
from enum import StrEnum

from long_context_retrieval.errors import DatasetError
from long_context_retrieval.rubric.reference import Evidence, Reference
from long_context_retrieval.rubric.reply import Citation
from long_context_retrieval.text import fold, keywords
from long_context_retrieval.workspace.registry import Document, Registry

# Room for a long sentence, and too little to quote a page and hope.
MAX_EXCERPT_CHARACTERS = 600
# Folded characters that an excerpt must share with the known sentence, or half of a short one.
MIN_OVERLAP = 40
MIN_SHARED_KEYWORDS = 2


class Finding(StrEnum):
    SUPPORTS = "supports the answer"
    IRRELEVANT = "is on its page but does not support the answer"
    TOO_LONG = f"is longer than {MAX_EXCERPT_CHARACTERS} characters"
    NO_DOCUMENT = "names no document: document_id and path must belong to the same one"
    NO_PAGE = "names a page that the document does not have"
    NOT_ON_PAGE = "has an excerpt that is not on that page"

    @property
    def is_false(self) -> bool:
        return self in (Finding.NO_DOCUMENT, Finding.NO_PAGE, Finding.NOT_ON_PAGE)


@dataclass(frozen=True)
class Check:
    finding: Finding
    facts: frozenset[int] = frozenset()
    """Which of the reference's evidence the citation covers, by position."""


def check_citation(citation: Citation, reference: Reference, registry: Registry) -> Check:
    document = registry.document(citation.document_id)
    if document is None or document.path != posixpath.normpath(citation.path):
        return Check(Finding.NO_DOCUMENT)
    if (page := registry.page_text(document, citation.page)) is None:
        return Check(Finding.NO_PAGE)
    excerpt = citation.excerpt
    if not fold(excerpt) or fold(excerpt) not in fold(page):
        return Check(Finding.NOT_ON_PAGE)
    if len(" ".join(excerpt.split())) > MAX_EXCERPT_CHARACTERS:
        return Check(Finding.TOO_LONG)
    if reference.evidence:
        facts = frozenset(
            index
            for index, fact in enumerate(reference.evidence)
            # By content, so that a second copy of a paper is as good as the first.
            if (locate(fact, registry).sha256, fact.page) == (document.sha256, citation.page)
            and _covers(excerpt, fact, page, reference)
        )
    else:
        supports = _is_on_topic(excerpt, reference) and (
            _states_answer(excerpt, page, reference) or not _can_be_quoted(reference, registry)
        )
        facts = frozenset({0} if supports else ())
    return Check(Finding.SUPPORTS if facts else Finding.IRRELEVANT, facts)


def locate(fact: Evidence, registry: Registry) -> Document:
    """The document that holds `fact`. Raises if the PDFs no longer match the dataset."""
    if (document := registry.document_at(fact.path)) is None:
        raise DatasetError(f"the evidence names {fact.path}, which the workspace has not indexed")
    if (page := registry.page_text(document, fact.page)) is None:
        raise DatasetError(
            f"the evidence names page {fact.page} of {fact.path}, which has {document.page_count}"
        )
    if fold(fact.excerpt or "") not in fold(page):
        raise DatasetError(f"the evidence's excerpt is not on page {fact.page} of {fact.path}")
    return document


def _covers(excerpt: str, fact: Evidence, page: str, reference: Reference) -> bool:
    needs_answer = reference.is_stated_in(fact.excerpt or page) and not _is_yes_or_no(reference)
    if needs_answer and not _states_answer(excerpt, page, reference):
        return False
    if not fold(fact.excerpt or ""):
        return _is_on_topic(excerpt, reference)
    known = fold(fact.excerpt or "")
    return _overlap(fold(page), fold(excerpt), known) >= min(MIN_OVERLAP, len(known) / 2)


def _overlap(page: str, first: str, second: str) -> int:
    """The most characters of `page` that an occurrence of each text has in common."""
    starts, others = _starts(page, first), _starts(page, second)
    return max(min(a + len(first), b + len(second)) - max(a, b) for a in starts for b in others)


def _starts(page: str, text: str) -> list[int]:
    return [index for index in range(len(page)) if page.startswith(text, index)]


def _states_answer(excerpt: str, page: str, reference: Reference) -> bool:
    """The excerpt may break or join a word differently, and may stop inside a longer number.
    So the page must state the answer as whole words, and the excerpt must contain it."""
    return reference.is_stated_in(page) and (
        reference.is_stated_in(excerpt)
        or any(
            fold(answer).isalpha() and fold(answer) in fold(excerpt) for answer in reference.answers
        )
    )


def _is_on_topic(excerpt: str, reference: Reference) -> bool:
    asked = keywords(reference.question)
    return len(asked & keywords(excerpt)) >= min(MIN_SHARED_KEYWORDS, len(asked))


def _is_yes_or_no(reference: Reference) -> bool:
    return fold(reference.answers[0]).rstrip(".") in ("yes", "no", "true", "false")


def _can_be_quoted(reference: Reference, registry: Registry) -> bool:
    """Whether any page spells the answer out, which none may for a sum or a verdict."""
    if _is_yes_or_no(reference):
        return False
    return any(registry.pages_with(answer, limit=1) for answer in reference.answers)
