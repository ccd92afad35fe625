"""Text out of a PDF. These functions run in a `Worker`."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import pypdfium2 as pdfium

from long_context_retrieval.errors import WorkspaceError

EXTRACTOR = f"pypdfium2 {pdfium.PYPDFIUM_INFO}"

# PDFium replaces a hyphen at the end of a line, and the line break, with one of these marks.
_BROKEN_WORD = re.compile(r"(?<=[^\W\d])[\ufffe\x02](?=[a-z])")
_BREAK_MARK = re.compile(r"[\ufffe\x02]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\u00ad\uffff]")
_LIGATURE = re.compile(r"[\ufb00-\ufb06]")
_PLACEHOLDER_TITLE = re.compile(r"untitled|.*\.(docx?|dvi|tex|pdf|indd)", re.IGNORECASE)
_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)


class UnreadablePdf(WorkspaceError):
    """This file is skipped, for the reason given."""


@dataclass(frozen=True)
class Outline:
    title: str
    page_count: int


def outline(path: Path) -> Outline:
    """The title is the PDF's own, or else the first line of its first page."""
    with _open(path) as document:
        title = " ".join(document.get_metadata_value("Title").split())
        if not title or _PLACEHOLDER_TITLE.fullmatch(title):
            title = _page_text(document, 0).partition("\n")[0].strip()
        return Outline(tidy(title)[:200], len(document))


def page_texts(path: Path, indices: range) -> list[str]:
    with _open(path) as document:
        return [_page_text(document, index) for index in indices]


def tidy(raw: str) -> str:
    """Join broken words and spell out ligatures, so that full-text search finds them."""
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), raw)
    text = _BREAK_MARK.sub("-", _BROKEN_WORD.sub("", text))
    return _CONTROL.sub("", text).strip()


def _open(path: Path) -> pdfium.PdfDocument:
    try:
        return pdfium.PdfDocument(path)
    except pdfium.PdfiumError as error:
        locked = error.err_code in _LOCKED
        raise UnreadablePdf(
            "encrypted: it needs a password" if locked else "corrupt, or not a PDF"
        ) from None


def _page_text(document: pdfium.PdfDocument, index: int) -> str:
    try:
        page = document[index]
        text = page.get_textpage().get_text_range()
    except pdfium.PdfiumError:
        raise UnreadablePdf(f"corrupt: page {index + 1} cannot be read") from None
    page.close()
    return tidy(text)
