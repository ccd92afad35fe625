"""Performs an action: from a command to its outcome. Nothing here changes an episode."""

from dataclasses import dataclass, replace

from sql_env.grades import RewardBreakdown, StepError
from sql_env.options import ResetOptions
from sql_env.server.actions.names import (
    asks_for_all,
    find_table,
    nearest_table,
)
from sql_env.server.actions.sql_text import holds_no_sql
from sql_env.server.actions.table import Command
from sql_env.server.blocking import may_block
from sql_env.server.engines import render
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.episode.lookups import error_text, search_text
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.schemas import show_schema
from sql_env.server.episode.state import Episode
from sql_env.server.episode.translator import TranslatorError
from sql_env.server.grading.compare.credit import Score
from sql_env.server.grading.prepared.graders import Answer
from sql_env.server.kinds import MESSAGE_CHARS, Question, shown
from sql_env.server.verifier import Verdict
from sql_env.vocabulary import ErrorKind


@dataclass(frozen=True, slots=True)
class Outcome:
    """What an action gave: text for the agent, and a verdict if a query was graded."""

    text: str
    result: Result | None = None
    error: StepError | None = None
    graded_sql: str = ""
    verdict: Verdict | None = None
    query: str = ""
    """The SQL that ran, if it could be an answer."""
    is_earlier: bool = False
    """What was graded is the last query that ran, and no SQL of this step's answer."""


def mistake(kind: ErrorKind, message: str) -> Outcome:
    """Make the outcome of an agent's mistake."""
    message = render.clip(message, MESSAGE_CHARS)
    return Outcome(f"Error: {message}", error=StepError(kind=kind, message=message))


def breakdown_of(score: Score) -> RewardBreakdown:
    """Give a score its form on the wire."""
    return RewardBreakdown(
        column_score=score.column,
        row_score=score.row,
        value_score=score.value,
        total_reward=score.total,
    )


class Performer:
    """Performs commands on one question of a task. Each action is a method of the same name."""

    def __init__(self, resources: Resources, asked: Question, episode: Episode) -> None:
        self._asked, self._task = asked, asked.task
        self._opened = resources.prepared.open_for(asked.task)
        self._options = options = episode.options
        self._wide, self._last_query = episode.schema.is_wide, episode.last_query
        self._style = resources.styles[options.style]
        # In an exam, the translator would solve the task for the agent.
        self._translator = resources.translator if options.mode == "practice" else None

    def perform(self, command: Command | None) -> Outcome:
        """Perform a command, or tell the agent that its reply held none."""
        if command is None:
            return self._no_action("no_action")
        try:
            return getattr(self, command.action.name)(command)
        except TranslatorError as error:
            return mistake("translator", f"The translator failed ({error}). Write it in SQL.")

    def describe(self, command: Command) -> Outcome:
        if (table := self._find_table(command)) is not None:
            return Outcome(self._bounded(self._opened.table_texts[table]))
        if asks_for_all(command.argument):
            if len(self._opened.schema_text) > self._options.max_schema_chars:
                return Outcome(self._overview())
            return Outcome(self._bounded("\n".join(self._opened.table_texts.values())))
        # Tools that are listed before the episode starts have no `search`, and search this way.
        if self._wide and (columns := search_text(self._opened, command.argument)[0]):
            return Outcome(f"No table has that name. These columns are like it:\n{columns}")
        return self._no_such_table(command.argument)

    def sample(self, command: Command) -> Outcome:
        table = self._find_table(command)
        if table is None:
            if not asks_for_all(command.argument):
                return self._no_such_table(command.argument)
            if len(self._opened.tables) != 1:
                tables = self._opened.table_names_text
                return mistake("unknown_table", f"Name a table to sample: {tables}.")
            [table] = self._opened.tables
        try:
            result, text = self._opened.sample(table)
        except QueryError as error:
            return self._show(error)
        return Outcome(text, result)

    def search(self, command: Command) -> Outcome:
        found, note = search_text(self._opened, command.argument)
        return Outcome((found or "No column has a name or a value like that.") + note)

    def query(self, command: Command) -> Outcome:
        if not command.plain:
            return self._try(command.argument)
        if self._options.mode == "exam":
            return self._no_action("exam_not_sql")
        if self._translator is None:
            return mistake("translator", self._say("not_sql"))
        may_block()
        engine = self._task.database.engine.name
        sql = self._translator.to_sql(command.argument, self._overview(), engine)
        outcome = self._try(sql)
        return replace(outcome, text=f"Translated to: {sql}\n{outcome.text}")

    def answer(self, command: Command) -> Outcome:
        if self._last_query and holds_no_sql(command.argument):
            outcome = self.grade(self._last_query)
            return replace(
                outcome, text=f"Your last query is submitted.\n{outcome.text}", is_earlier=True
            )
        if command.form and not command.argument.strip():
            return mistake("no_action", self._say("nothing_to_submit"))
        return self.grade(command.argument)

    def grade(self, sql: str) -> Outcome:
        """Run SQL and give it a verdict."""
        answer = self._asked.run(sql)
        seen = self._show(answer, sql)
        verdict = self._asked.verify(sql, answer, self._options)
        return Outcome(seen.text, seen.result, seen.error, sql, verdict, seen.query)

    def _no_action(self, template: str) -> Outcome:
        advice = self._style.advice(self._options.mode, self._last_query)
        return mistake("no_action", f"{self._say(template)} {advice}".rstrip())

    def _say(self, template: str) -> str:
        return self._style.say(template, engine=self._task.database.engine.name)

    def _overview(self) -> str:
        options = ResetOptions.model_validate({"max_schema_chars": self._options.max_schema_chars})
        return show_schema(self._opened, self._task, options).text

    def _bounded(self, text: str) -> str:
        """Cut a wide database's description to the length that the prompt's schema may have."""
        limit = self._options.max_schema_chars
        if not self._wide or len(text) <= limit:
            return text
        kept = text[:limit].rpartition("\n")[0]
        left_out = render.counted(text.count("\n", len(kept)), "more line")
        return f"{kept}\nLeft out here: {left_out}. Search for a column by its name."

    def _find_table(self, command: Command) -> str | None:
        names, text = list(self._opened.tables), command.argument
        table = find_table(text, names)
        if table is None and command.plain and self._translator and not asks_for_all(text):
            may_block()
            return self._translator.pick_table(text, names)
        return table

    def _no_such_table(self, text: str) -> Outcome:
        nearest = nearest_table(text, list(self._opened.tables))
        name_text = self._opened.database.engine.name_text
        advice = f" The nearest name is {name_text(nearest)}." if nearest else ""
        tables = self._opened.table_names_text
        return mistake("unknown_table", f"No such table.{advice} The tables are: {tables}.")

    def _try(self, sql: str) -> Outcome:
        if (seen := self._asked.look(sql)) is not None:
            return replace(self._show(seen, sql), query="")
        if self._options.mode == "practice":
            return self.grade(sql)
        return self._show(self._asked.run(sql), sql)

    def _show(self, answer: Answer, sql: str = "") -> Outcome:
        if not isinstance(answer, QueryError):
            result, text = shown(answer, self._opened)
            return Outcome(text, result, query=sql)
        return mistake(answer.kind, error_text(self._opened, sql, answer))
