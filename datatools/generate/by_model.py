"""Tasks that a language model writes. One is kept only if an attempt with no gold solves it."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import repeat

from sql_env.data.dice import Dice
from sql_env.datatools.generate.entities import Role
from sql_env.datatools.generate.forms import DEPTHS
from sql_env.datatools.generate.notes import Note
from sql_env.datatools.generate.star import stars_of
from sql_env.datatools.generate.survey import Subset, survey
from sql_env.datatools.splitting import plain_words, shape_of
from sql_env.errors import DataError
from sql_env.server.actions.reading import final_query
from sql_env.server.actions.replies import END_OF_REASONING
from sql_env.server.chat.endpoint import ChatClient, Endpoint, EndpointError
from sql_env.server.engines import syntax
from sql_env.server.engines.render import SchemaWriter
from sql_env.server.engines.result import QueryError
from sql_env.server.episode.resources import store_for
from sql_env.server.files import without_surrogates
from sql_env.server.grading.prepared.played import on_engine
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import Question, kind_of
from sql_env.server.tasks.statements import derive_difficulty
from sql_env.server.tasks.task import DatabaseRef, Task

EXAMPLE_VALUES = 3
PATIENCE = 50
"""A model that writes this many tasks in a row which are all dropped is asked for no more."""
_ENDPOINT_PATIENCE = 5
_WHOLE_SCHEMA_CHARS = 12_000
_MAX_QUESTION_CHARS = 1000
_QUESTION = re.compile(
    r"^[\W\d]*question\b[\d ]*[*:\s]+(.+?)\s*(?:\n\s*\n|```|\n\W*(?:sql|query)\W*:|\nSELECT |\Z)",
    re.IGNORECASE | re.MULTILINE | re.DOTALL,
)
_HOLDS_SQL = re.compile(r"\bSELECT\b.*\bFROM\b|\b(GROUP|ORDER) BY\b|```", re.DOTALL)

_IDEAS = (
    "a count or a total under two conditions",
    "a figure for each group, from a join",
    "the top few groups by a figure",
    "a figure for each month or year",
    "each group's share of a total",
    "a rate: the percentage of rows that meet a condition",
    "the change between two periods",
    "the time between two dates",
    "the best of each group",
    "things that have no match in another table",
    "groups that are above the average group",
    "a cohort: things grouped by when they first appear",
)
_BE_EXACT = (
    "The question must be plain English with no SQL, and so exact that any careful reader gets the "
    "same result: say which columns to give, which rows count, and any order."
)
_WRITE_TASK = (
    "Write one question that an analyst would ask of this data, and the {engine} query that "
    f"answers it. If the tables allow, ask for {{idea}}. {_BE_EXACT} Reply in this form:\n\n"
    "Question: ...\n```sql\n...\n```"
)
_WRITE_QUESTION = (
    "Write the question that this query answers, as an analyst would ask it.\n\n```sql\n{sql}\n```"
    f"\n\n{_BE_EXACT} Reply in this form:\n\nQuestion: ..."
)
_ANSWER = "Answer this question with one {engine} query, in a ```sql block.\n\n{question}"


class _DroppedError(Exception):
    """A task is not kept. The message follows a count: "3 with no question"."""


class ModelWriter:
    """Has a model write tasks for one database. `dropped` counts those not kept, by the cause."""

    def __init__(self, ref: DatabaseRef, subset: Subset, notes: Sequence[Note]) -> None:
        self.dropped: Counter[str] = Counter()
        self._ref, self._subset, self._notes = ref, subset, notes
        self._prepared = PreparedTasks(store=store_for())
        self._opened = self._prepared.open(ref)
        self._tables = {table.name.lower(): table for table in subset.of(self._opened)}
        self._model = survey(self._opened, subset)
        if not self._model.entities:
            raise DataError(f"{ref.location} gives no tasks: it has no table with rows")
        self._examples = {
            (entity.name, field.name): list(dict.fromkeys(field.values))[:EXAMPLE_VALUES]
            for entity in self._model.entities
            for field in entity.fields
            if field.role is not Role.HOUSEKEEPING
        }
        self._seen: set[Hashable] = set()

    def remember(self, question: str, sql: str) -> None:
        """Take note of a task that was written before."""
        with suppress(QueryError):
            self._seen.update(self._marks(self._task(question, sql)))

    async def write(
        self,
        endpoint: Endpoint,
        on_task: Callable[[Task | None], None],
        *,
        count: int,
        concurrency: int,
        seed: int,
        queries: Iterable[str] | None = None,
    ) -> None:
        """Pass up to `count` new tasks to `on_task`, and None for each one that is dropped.

        With `queries`, only their questions are written.
        Raises EndpointError if the endpoint stops answering, once the tasks under way are done.
        """
        jobs = zip(queries, repeat("")) if queries is not None else self._ideas(Dice(seed))
        unclaimed, misses, failures = count, 0, 0
        fatal: list[EndpointError] = []

        async def work() -> None:
            nonlocal unclaimed, misses, failures
            while unclaimed and misses < PATIENCE and not fatal and (job := next(jobs, None)):
                unclaimed -= 1
                try:
                    on_task(await self._new_task(author, solver, *job))
                    misses = failures = 0
                    continue
                except _DroppedError as cause:
                    self.dropped[str(cause)] += 1
                    misses, failures = misses + (queries is None), 0
                except EndpointError as error:
                    self.dropped["with no reply from the endpoint"] += 1
                    failures += 1
                    if error.kind in ("no_access", "connection") or failures >= _ENDPOINT_PATIENCE:
                        fatal.append(error)
                unclaimed += 1
                on_task(None)

        varied = replace(endpoint, temperature=0.8, default_temperature=0.8)
        async with ChatClient(varied) as author, ChatClient(endpoint) as solver:
            await asyncio.gather(*(work() for _ in range(concurrency)))
        if fatal:
            raise fatal[0]

    def _ideas(self, dice: Dice) -> Iterator[tuple[str, str]]:
        """Yield jobs with no query, but a prompt on some facts and a few tables joined to them."""
        model = self._model
        weighted = stars_of(model, DEPTHS["hard"], self._notes)
        while True:
            star = dice.pick(weighted)
            paths = (source.path for source in dice.shuffled(star.sources)[:3])
            names = [star.fact.name, *(link.parent.name for path in paths for link in path)]
            children = (link.child.name for link in model.links if link.parent.name in names)
            schema = self._schema([*names, *dice.shuffled(children)[:1]], self._notes)
            request = _WRITE_TASK.format(engine=self._ref.engine.name, idea=dice.pick(_IDEAS))
            yield "", f"{schema}\n\n{request}"

    async def _new_task(
        self, author: ChatClient, solver: ChatClient, sql: str, prompt: str
    ) -> Task:
        """Ask for a task, or for the question of `sql`. Raises _DroppedError and EndpointError."""
        if sql:  # No request is spent on a query that would be dropped whatever its question.
            tables, _ = await asyncio.to_thread(self._vetted, self._task("", sql))
            prompt = f"{self._schema(tables, self._notes)}\n\n{_WRITE_QUESTION.format(sql=sql)}"
        task = await asyncio.to_thread(self._task, *_read_reply(await _ask(author, prompt), sql))
        tables, marks = await asyncio.to_thread(self._vetted, task)
        kind = kind_of(self._prepared, task)
        whole = self._schema(self._tables)
        schema = whole if len(whole) <= _WHOLE_SCHEMA_CHARS else self._schema(tables)
        request = _ANSWER.format(engine=self._ref.engine.name, question=kind.statement())
        parts = filter(None, (schema, task.evidence, request))
        answer = final_query(await _ask(solver, "\n\n".join(parts)))
        if not await asyncio.to_thread(_solves, kind, answer):
            raise _DroppedError("that a separate attempt did not solve")
        self._require_new(marks)  # Another request may have brought the same meanwhile.
        self._seen.update(marks)
        return task

    def _task(self, question: str, sql: str) -> Task:
        """The agent is told the notes' prose, and each definition that the question names."""
        told = [note.text for note in self._notes if note.bears_on(question)]
        task = Task("", "", 0, self._ref, question, sql, derive_difficulty(sql))
        return on_engine(self._prepared, replace(task, evidence="\n".join(told) or None), None)

    def _vetted(self, task: Task) -> tuple[list[str], list[Hashable]]:
        """Return the tables that a sound, new task reads, and its marks. Raises _DroppedError."""
        try:
            marks = self._marks(task)
            with closing(self._opened.database.empty_copy()) as empty:
                # With no rows, a query that is let run could divide by zero.
                columns = empty.columns_read(f"SELECT * FROM ({task.gold}\n) AS t LIMIT 0")
        except QueryError:
            raise _DroppedError("with a query that does not run") from None
        known = {name.lower() for name in self._opened.tables}
        named = (
            syntax.tables_read(tree) for tree in syntax.statements(task.gold, self._ref.engine)
        )
        tables = [name for names in named for name in names if name in known]
        if not tables:
            raise _DroppedError("with a query on none of the tables")
        if not self._tables.keys() >= set(tables) or any(self._subset.hides(*c) for c in columns):
            raise _DroppedError("with a table or column that is left out")
        self._require_new(marks)
        if findings := kind_of(self._prepared, task).audit():
            raise _DroppedError(f"with the fault `{findings[0].fault}`")
        return tables, marks

    def _marks(self, task: Task) -> list[Hashable]:
        """Two tasks are one if they have the same words, or the same shape and result."""
        kind = kind_of(self._prepared, task)
        if isinstance(result := kind.run(task.gold), QueryError):
            raise result
        answer = shape_of(task.gold, self._opened), kind.result_key(task.gold, result)
        return [plain_words(task.question), answer]

    def _require_new(self, marks: list[Hashable]) -> None:
        if not self._seen.isdisjoint(marks):
            raise _DroppedError("not new")

    def _schema(self, names: Iterable[str], notes: Sequence[Note] = ()) -> str:
        """Write these tables with sample values, the joins that are not declared, and the notes."""
        tables = {name: self._tables[name] for name in map(str.lower, names)}
        joins = [
            f"-- {link.child.sql}.{link.reference.sql} refers to {link.parent.sql}.{link.key.sql}"
            for link in self._model.links
            if {link.child.name.lower(), link.parent.name.lower()} <= tables.keys()
            if not tables[link.child.name.lower()].foreign_keys
        ]
        ddl = SchemaWriter(self._ref.engine).ddl(list(tables.values()), self._examples)
        told = ["\nThe owner's notes:", *(note.text for note in notes)] if notes else []
        return "\n".join([ddl, *joins, *told])


def _solves(kind: Question, answer: str | None) -> bool:
    return answer is not None and kind.verify(answer, kind.run(answer)).correct


async def _ask(client: ChatClient, prompt: str) -> str:
    reply = await client.complete([{"role": "user", "content": prompt}])
    if reply.cut_short:
        raise _DroppedError(f"with a reply that was cut short (`{reply.cut_short}`)")
    return END_OF_REASONING.split(reply.text)[-1]


def _read_reply(reply: str, sql: str) -> tuple[str, str]:
    """Find the question, and the query unless it is given. Some models answer in JSON."""
    try:
        fields = json.loads(reply[reply.index("{") : reply.rindex("}") + 1], strict=False)
        question, query = (
            str(fields["question"]),
            str(fields.get("query") or fields.get("sql") or ""),
        )
    except (ValueError, KeyError, RecursionError):
        labelled = _QUESTION.search(reply)
        # A model often leaves the label out. Then its first paragraph must end as a question does.
        first = reply.split("```")[0].strip().split("\n\n")[0]
        question = labelled[1] if labelled else first * first.endswith("?")
        query = reply[labelled.end(1) :] if labelled else reply
    question = without_surrogates(" ".join(question.replace("\0", "").strip("* ").split()))
    sql = sql or without_surrogates(final_query(query) or "").rstrip("; \n")
    if not sql or not re.search(r"\w", question) or len(question) > _MAX_QUESTION_CHARS:
        raise _DroppedError("with no question or no query in the reply")
    if _HOLDS_SQL.search(question) or plain_words(sql) in plain_words(question):
        raise _DroppedError("with SQL in the question")
    return question, sql
