"""Four short papers and eight questions, all model-written. Nothing in them is real."""

import io
from collections.abc import Sequence
from pathlib import Path
from xml.sax.saxutils import escape

from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import PageBreak, Paragraph, SimpleDocTemplate

from long_context_retrieval.dataset.rows import Row, read_rows
from long_context_retrieval.storage import write_atomically
from long_context_retrieval.workspace.catalogue import Paper
from long_context_retrieval.workspace.layout import Workspace

_HERE = Path(__file__).parent
_NOTICE = "This is a model-written sample. Its systems, data and results are fictional."


def write_papers(workspace: Workspace) -> list[Paper]:
    papers = []
    for source in sorted(_HERE.glob("*.txt")):
        pages = f"{source.read_text()}\n{_NOTICE}".split("\n---\n")
        title = pages[0].partition("\n")[0]
        target, content = workspace.root / f"{source.stem}.pdf", typeset(title, pages)
        if not target.exists() or target.read_bytes() != content:
            write_atomically(target, content)
        papers.append(Paper(path=target.name, title=title))
    return papers


def questions() -> list[Row]:
    return read_rows(_HERE / "questions.jsonl")


def typeset(title: str, pages: Sequence[str]) -> bytes:
    """A PDF, the same bytes each time. The first paragraph of each page is its heading."""
    styles = getSampleStyleSheet()
    story = []
    for page in pages:
        heading, *paragraphs = map(escape, page.split("\n\n"))
        story.append(Paragraph(heading, styles["Heading1"]))
        story.extend(Paragraph(paragraph, styles["BodyText"]) for paragraph in paragraphs)
        story.append(PageBreak())
    pdf = io.BytesIO()
    SimpleDocTemplate(pdf, title=title, author="", invariant=True).build(story)
    return pdf.getvalue()
