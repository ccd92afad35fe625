"""The score: the right answer, times how well its citations support it."""

from dataclasses import dataclass

from long_context_retrieval.rubric.citations import Check, Finding, check_citation
from long_context_retrieval.rubric.reference import Reference
from long_context_retrieval.rubric.reply import MalformedReply, Reply, parse_reply
from long_context_retrieval.workspace.registry import Registry

# Citations beyond one for each fact that are tolerated before the reply counts as a spray.
SPARE_CITATIONS = 2


@dataclass(frozen=True)
class Verdict:
    reason: str
    well_formed: bool = False
    correct: bool = False
    support: float = 0.0

    @property
    def reward(self) -> float:
        # A product, since a sum would pay for a remembered answer with an invented source.
        return self.correct * self.support


def grade(text: str, reference: Reference, registry: Registry) -> Verdict:
    try:
        reply = parse_reply(text)
    except MalformedReply as error:
        return Verdict(f"malformed: {error}")
    correct = reference.accepts(reply.answer)
    support, remarks = _support(reply, reference, registry)
    reason = "; ".join([f"the answer is {'right' if correct else 'wrong'}", *remarks])
    return Verdict(reason, well_formed=True, correct=correct, support=support)


def _support(reply: Reply, reference: Reference, registry: Registry) -> tuple[float, list[str]]:
    needed = len(reference.evidence) or 1
    allowed = needed + SPARE_CITATIONS
    if len(reply.citations) > allowed:
        return 0.0, [f"{len(reply.citations)} citations are a spray: {allowed} are allowed"]
    checks = [check_citation(citation, reference, registry) for citation in reply.citations]
    remarks = _remarks(checks)
    if any(check.finding.is_false for check in checks):
        return 0.0, remarks
    covered = len({fact for check in checks for fact in check.facts})
    return covered / (needed + len(remarks)), [*remarks, f"{covered} of {needed} facts are cited"]


def _remarks(checks: list[Check]) -> list[str]:
    """A line for each citation that did not help."""
    return [
        f"citation {position} {check.finding}"
        for position, check in enumerate(checks, start=1)
        if check.finding is not Finding.SUPPORTS
    ]
