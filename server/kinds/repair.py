"""A repair: a question that comes with a faulty query, and with what that gives."""

from sql_env.server.engines.render import clip
from sql_env.server.grading.audit import CANNOT_RUN, Finding
from sql_env.server.kinds.question import Answer, Grading, Question
from sql_env.server.kinds.showing import shown
from sql_env.server.reward import gain_over
from sql_env.server.verifier import Verdict

_SHOWN_SQL_CHARS = 20_000


class Repair(Question):
    """A wrong answer earns only what it gains over the faulty query, which the agent was given."""

    purpose = "You repair faulty SQL for a {engine} database, so that it does what is asked."

    def statement(self) -> str:
        faulty = clip(self._faulty, _SHOWN_SQL_CHARS)
        return f"{super().statement()}\nThis SQL is faulty:\n{faulty}\nIt gives:\n{self.symptom()}"

    def symptom(self) -> str:
        opened = self.prepared.open_for(self.task)
        return self.prepared.noted(self.task, "shown", lambda: shown(self._run_faulty(), opened)[1])

    def verify(self, sql: str, answer: Answer, grading: Grading) -> Verdict:
        verdict = super().verify(sql, answer, grading)
        if verdict.correct or not verdict.score.total:
            return verdict
        score = gain_over(verdict.score, self._faulty_score(grading))
        return Verdict(score, verdict.mismatch, verdict.miss)

    def is_playable(self) -> bool:
        return super().is_playable() and self._is_faulty()

    def is_fair(self) -> bool:
        return super().is_fair() and self._is_faulty()

    def audit(self) -> list[Finding]:
        findings = super().audit()
        if not any(finding.fault in CANNOT_RUN for finding in findings) and not self._is_faulty():
            findings.append(Finding("not_faulty", "its faulty query is graded as right"))
        return findings

    @property
    def _faulty(self) -> str:
        return self.task.faulty_query or ""

    def _run_faulty(self) -> Answer:
        return self.run(self._faulty)

    def _is_faulty(self) -> bool:
        return self._faulty_score(Grading()) < 1

    def _faulty_score(self, grading: Grading) -> float:
        def score() -> float:
            verdict = super(Repair, self).verify(self._faulty, self._run_faulty(), grading)
            return verdict.score.total

        return self.prepared.noted(self.task, grading, score)
