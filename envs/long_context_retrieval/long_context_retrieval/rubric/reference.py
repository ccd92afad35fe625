"""What a reply is measured against, and whether its answer is that one."""

from pydantic import BaseModel, Field

from long_context_retrieval.text import number, states, tokens

_ARTICLES = {"a", "an", "the"}
MAX_UNIT_WORDS = 2


class Evidence(BaseModel, frozen=True, extra="forbid"):
    """A fact that the answer rests on: its page and, if known, the sentence that states it."""

    path: str
    page: int = Field(ge=1)
    excerpt: str | None = None


class Reference(BaseModel, frozen=True):
    question: str
    answers: tuple[str, ...]
    evidence: tuple[Evidence, ...] = ()

    def accepts(self, answer: str) -> bool:
        """Equality and never containment, so that a list of candidates is simply wrong."""
        if not (given := _essence(answer)):
            return answer.strip() in self.answers  # Only symbols, such as `<-`.
        return any(
            _joined(given) == _joined(wanted) or self._adds_a_unit(given, wanted)
            for wanted in map(_essence, self.answers)
        )

    def is_stated_in(self, text: str) -> bool:
        return any(states(text, answer) for answer in self.answers)

    def _adds_a_unit(self, given: list[str], wanted: list[str]) -> bool:
        """`37 milliseconds` for `37`, if the evidence or the question puts it so."""
        value, *unit = given
        if [value] != wanted or number(value) is None or len(unit) > MAX_UNIT_WORDS:
            return False
        if any(number(word) is not None for word in unit):
            return False
        words = " ".join(unit)
        return states(self.question, f"how many {words}") or any(
            states(fact.excerpt or "", f"{value} {words}") for fact in self.evidence
        )


def _essence(answer: str) -> list[str]:
    words = tokens(answer)
    return words[1:] if len(words) > 1 and words[0] in _ARTICLES else words


def _joined(words: list[str]) -> str:
    """`re-ranker` and `reranker` come out the same, and `1 2` and `12` do not."""
    return "".join(f"<{word}>" if word[-1].isdigit() else word for word in words)
