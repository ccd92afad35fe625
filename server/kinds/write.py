"""A write: a request to change the data."""

from sql_env.server import write_verifier
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.excerpt import Excerpt
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.audit import CANNOT_RUN, Finding
from sql_env.server.grading.leniency import Leniency
from sql_env.server.grading.result_key import changes_key
from sql_env.server.grading.writes.audit import audit_write, weakness
from sql_env.server.grading.writes.prepared import PreparedWrites
from sql_env.server.kinds.question import Answer, Grading, Question
from sql_env.server.kinds.repair import Repair
from sql_env.server.verifier import Verdict

# It is said with the request, since a client with tools of its own shows no system prompt.
_HOW = (
    "Do this with INSERT, UPDATE or DELETE statements. A query may hold those too: it shows what "
    "would change, and is then undone."
)


class Write(Question):
    """The agent may also run statements that write, and is graded on the state that they leave."""

    purpose = "You change the data in a {engine} database by writing SQL."
    practice_rule = "Each query that writes is scored, and a correct one ends the episode."
    hidden_rule = "Your SQL is also checked on other data, so copied ids or values will not pass."

    def statement(self) -> str:
        return f"{super().statement()}\n{_HOW}"

    def run(self, sql: str) -> Answer:
        return write_verifier.run(self.prepared, self.task, sql)

    def look(self, sql: str) -> Answer | None:
        database = self.prepared.open_for(self.task).database
        excerpt = Excerpt(database.limits.max_shown_rows, cells=0)
        try:
            return database.run(sql, self._keys.budget(self.task), excerpt)
        except QueryError as error:
            # The engine tells a write from a query, by refusing it.
            return None if error.kind == "forbidden" else error

    def verify(self, sql: str, answer: Answer, grading: Grading) -> Verdict:
        assert not isinstance(answer, Result)
        rule, reward, leniency = grading
        places = (leniency | Leniency(self.task.decimals)).decimals
        return write_verifier.verify(self.prepared, self.task, sql, answer, rule, reward, places)

    def result_key(self, sql: str, answer: Result | Changes) -> str:
        assert isinstance(answer, Changes)
        return changes_key(answer)

    @property
    def _keys(self) -> PreparedWrites:
        return self.prepared.writes

    def is_playable(self) -> bool:
        return not any(each.fault in (*CANNOT_RUN, "always_empty") for each in self._faults())

    def is_fair(self) -> bool:
        return not any(finding.keeps_from_draws for finding in self._faults())

    def audit(self) -> list[Finding]:
        return audit_write(self.prepared, self.task)

    def _faults(self) -> list[Finding]:
        golds = self.task.for_each_gold()
        return [finding for one in golds for finding in weakness(self.prepared, one)]


class RepairOfWrite(Repair, Write):
    """A write that comes with faulty statements."""
